"""The tool behind `memplan-opt`: `xdsl-opt` with our dialects, parser and error messages."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import IO

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass, PassPipeline
from xdsl.syntax_printer import SyntaxPrinter
from xdsl.utils.exceptions import ArgSpecParseError, DiagnosticException, ParseError
from xdsl.xdsl_opt_main import xDSLOptMain

from memplan import limits
from memplan.dialects.portable import make_portable
from memplan.dialects.printer import PortablePrinter
from memplan.dialects.registration import load_definitions
from memplan.dialects.shielding import shield_extended_ops
from memplan.dialects.standard.parser import ModuleParser
from memplan.dialects.verification import verify, verify_dominance
from memplan.errors import MemplanError
from memplan.files import check_outputs, write_atomically
from memplan.frontend.mlir import decode_mlir_text
from memplan.passes import ALL_PASSES


class MemplanOpt(xDSLOptMain):
    """An `xdsl-opt` whose errors have source locations, and which writes `-o` only on success."""

    def register_all_dialects(self) -> None:
        super().register_all_dialects()
        load_definitions(self.ctx)

    def register_all_passes(self) -> None:
        super().register_all_passes()
        # the passes themselves, not their wrappers for `xdsl-opt`
        self.available_passes |= ALL_PASSES

    def setup_pipeline(self) -> None:
        try:
            super().setup_pipeline()
        except (ValueError, TypeError) as error:
            raise MemplanError(f"bad pipeline: {' '.join(str(error).split())}") from error
        upstream_callback = self.pipeline.callback
        assert upstream_callback is not None
        # xDSL's callback would verify too, with errors that have no location.
        self._verifies, self.args.disable_verify = not self.args.disable_verify, True
        prints_between_passes, self.args.print_between_passes = (
            self.args.print_between_passes,
            False,
        )

        def run_between_passes(
            previous_pass: ModulePass | None, module: ModuleOp, next_pass: ModulePass | None
        ) -> None:
            previous_pass, next_pass = (
                p.inner if isinstance(p, _ShieldedPass) else p for p in (previous_pass, next_pass)
            )
            if self._verifies and previous_pass is not None:
                is_memplan_pass = any(
                    adjacent_pass and adjacent_pass.name in ALL_PASSES
                    for adjacent_pass in (previous_pass, next_pass)
                )
                (verify if is_memplan_pass else _verify_leniently)(module)
            if prints_between_passes and previous_pass and next_pass:
                print(f"IR after {previous_pass.name}:\n{self._format_module(module.clone())}\n\n")
            upstream_callback(previous_pass, module, next_pass)

        passes = (p if p.name in ALL_PASSES else _ShieldedPass(p) for p in self.pipeline.passes)
        self.pipeline = PassPipeline(tuple(passes), run_between_passes)

    def get_input_stream(self) -> tuple[IO[bytes], str]:
        if self.args.input_file == "-":
            self.args.input_file = None
        if self.args.input_file is not None:
            limits.check_file_size(Path(self.args.input_file), limits.MLIR_FILE_BYTES)
        stream, extension = super().get_input_stream()
        return stream, extension if extension in self.available_frontends else "mlir"

    def parse_chunk(
        self, chunk: IO[bytes], file_extension: str, start_offset: int = 0
    ) -> ModuleOp | None:
        if (self.args.frontend or file_extension) != "mlir":
            return super().parse_chunk(chunk, file_extension, start_offset)
        name = self.get_input_name()
        parser = ModuleParser(
            self.ctx, decode_mlir_text(chunk.read(), name), name, start_offset + 1
        )
        try:
            return parser.read(allow_implicit_module=not self.args.no_implicit_module)
        except MemplanError as error:
            if not self.args.parsing_diagnostics:
                raise
            print(error.format_diagnostic())

    def apply_passes(self, prog: ModuleOp) -> None:
        try:
            if self._verifies:
                verify(prog)
                verify_dominance(prog)
            super().apply_passes(prog)
        except MemplanError as error:
            if self.args.verify_diagnostics:
                raise DiagnosticException(error.format_diagnostic()) from error
            raise

    def output_resulting_program(self, prog: ModuleOp) -> str:
        if self.args.target != "mlir":
            return super().output_resulting_program(prog)
        return self._format_module(prog)

    def _format_module(self, module: ModuleOp) -> str:
        if self._verifies:
            make_portable(module)
        text = StringIO()
        printer = (_Highlighter if self.args.syntax_highlight else PortablePrinter)(
            stream=text,
            print_generic_format=self.args.print_op_generic,
            print_properties_as_attributes=self.args.print_no_properties,
            print_debuginfo=self.args.print_debuginfo,
        )
        printer.print_op(module)
        printer.print_metadata(self.ctx.loaded_dialects)
        return f"{text.getvalue()}\n\n"

    def prepare_output(self) -> IO[str]:
        return sys.stdout if self.args.output_file in (None, "-") else self._output

    def run(self) -> None:
        if self.args.output_file not in (None, "-"):
            source = "/dev/stdin" if self.args.input_file in (None, "-") else self.args.input_file
            check_outputs([Path(self.args.output_file)], [Path(source)])
        self._output = _BufferedOutput()
        super().run()
        if self.args.output_file not in (None, "-"):
            write_atomically(Path(self.args.output_file), self._output.getvalue().encode())


class _Highlighter(PortablePrinter, SyntaxPrinter):
    pass


def _verify_leniently(module: ModuleOp) -> None:
    """Raises only if both memplan's verifier and xDSL's reject `module`.

    An upstream pass may produce IR that breaks an MLIR rule which `xdsl-opt` does not check.
    """
    try:
        verify(module)
    except MemplanError as memplan_error:
        try:
            module.verify()
        except DiagnosticException:
            raise memplan_error from None


@dataclass(frozen=True)
class _ShieldedPass(ModulePass):
    """Runs the upstream pass `inner`, and hides from it the extended ops that it would
    misinterpret.
    """

    name = "shielded"
    inner: ModulePass

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with shield_extended_ops(op):
            self.inner.apply(ctx, op)


class _BufferedOutput(StringIO):
    """Output that is written to its file only if every chunk succeeds."""

    def close(self) -> None:
        pass


def run_passes(argv: Sequence[str] | None) -> None:
    """Runs the tool on the command line `argv`, and raises xDSL's diagnostics as `MemplanError`."""
    try:
        MemplanOpt("Run memplan's and xDSL's passes on MLIR.", argv).run()
    except ArgSpecParseError as error:
        _, _, text, _, message = map(str.strip, str(error).strip().split("\n", 4))
        raise MemplanError(f"bad pipeline or target {text!r}: {message}") from error
    except (DiagnosticException, ParseError) as error:
        raise MemplanError(str(error)) from error
