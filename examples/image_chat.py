"""Ask a running server about pictures, with the `openai` client.

vllm serve model.gguf                  # with mmproj-*.gguf beside it; or `make serve`
python examples/image_chat.py [PICTURE ...] [--ask QUESTION]

Without a picture, it draws a red circle.
"""

import argparse
import base64
import io
import mimetypes
import os
import sys
from pathlib import Path
from typing import Any

import openai
from PIL import Image, ImageDraw


def image_part(content: bytes, media_type: str | None) -> dict[str, Any]:
    url = f"data:{media_type or 'image/png'};base64,{base64.b64encode(content).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def red_circle() -> bytes:
    image, file = Image.new("RGB", (512, 512), "white"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((106, 106, 406, 406), "red")
    image.save(file, "PNG")
    return file.getvalue()


def chat(url: str, pictures: list[Path], question: str) -> None:
    images = [image_part(path.read_bytes(), mimetypes.guess_type(path)[0]) for path in pictures]
    content: list[Any] = [*(images or [image_part(red_circle(), "image/png")]), {"type": "text", "text": question}]
    client = openai.OpenAI(base_url=url, api_key=os.environ.get("VLLM_API_KEY", "none"))
    model = client.models.list().data[0].id
    for chunk in client.chat.completions.create(
        model=model, messages=[{"role": "user", "content": content}], temperature=0, max_tokens=200, stream=True
    ):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pictures", nargs="*", type=Path, metavar="PICTURE")
    parser.add_argument("--ask", default="What is in this image?", metavar="QUESTION")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1", help="by default, %(default)s")
    options = parser.parse_args()
    try:
        chat(options.url, options.pictures, options.ask)
    except (OSError, openai.APIError) as error:
        sys.exit(f"Asking {options.url} failed: {error}")


if __name__ == "__main__":
    main()
