"""Taking the layers of a loaded vLLM model. These modules import vLLM."""
