"""What the Makefile and the tests need from outside the checkout: llama.cpp's tools and a real model."""
