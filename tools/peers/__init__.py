"""specdec beside onnxruntime-genai and llama.cpp. Run `python -m tools.peers --help` in a checkout."""
