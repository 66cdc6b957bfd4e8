"""The branch weights of `cf.cond_br`, which xDSL lacks."""

from xdsl.dialects import cf
from xdsl.dialects.builtin import DenseArrayBase, i32
from xdsl.irdl import opt_prop_def

from memplan.dialects.standard.extensions import extend_op, register_verifier

extend_op(
    cf.ConditionalBranchOp,
    (
        "$cond (`weights` `(` $branch_weights^ `)`)? `,` "
        "$then_block (`(` $then_arguments^ `:` type($then_arguments) `)`)? `,` "
        "$else_block (`(` $else_arguments^ `:` type($else_arguments) `)`)? attr-dict"
    ),
    branch_weights=opt_prop_def(DenseArrayBase.constr(i32)),
)
register_verifier(cf.ConditionalBranchOp)(cf.ConditionalBranchOp.verify_)
