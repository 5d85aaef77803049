"""What `dotfuse.migraphx` needs to speak in MIGraphX's terms. Classes keep their names there."""
