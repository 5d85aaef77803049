"""The passes that gather instructions into `mlir_op`s, each of which becomes one dispatch."""
