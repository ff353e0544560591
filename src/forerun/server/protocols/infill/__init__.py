"""Fill in the middle, for editors: the prompt, and llama.cpp's /infill."""
