"""What the commands and the Python API do, put together from the layers below."""
