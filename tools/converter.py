"""Run llama.cpp's converter in place, where it finds its own copy of the `gguf` package.

python converter.py SOURCE PRE ARGUMENT...

The converter recognises a BPE split rule by hashing token ids, which fails on a small vocabulary.
A PRE that is not empty replaces that one look-up. Nothing else is changed.
"""

import importlib
import sys

if __name__ == "__main__":
    source, pre = sys.argv[1:3]
    del sys.argv[1:3]
    sys.path[0] = source
    converter = importlib.import_module("convert_hf_to_gguf")
    if pre:
        importlib.import_module("conversion.base").TextModel.get_vocab_base_pre = lambda self, tokenizer: pre
    converter.main()
