"""The importer of TensorFlow Lite files, which reproduces the arithmetic of TFLite Micro."""
