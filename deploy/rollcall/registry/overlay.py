"""Lists the Python packages that a job finds in vLLM's image, and names the package of a module."""

from __future__ import annotations

from rollcall.spec.pins import canonical

# What vLLM 0.26 requires, directly or not, and what its Dockerfile adds. CUDA's own libraries are left out.
IN_IMAGE = frozenset(
    """
    accelerate aiohappyeyeballs aiohttp aiosignal annotated-doc annotated-types anthropic anyio astor attrs bitsandbytes
    blake3 cachetools cbor2 certifi cffi charset-normalizer click cloudpickle compressed-tensors cryptography depyf dill
    dnspython docstring-parser einops email-validator fastapi filelock frozenlist fsspec googleapis-common-protos grpcio
    h11 hf-xet httpcore httptools httpx huggingface-hub idna ijson interegular jinja2 jiter jmespath jsonschema
    jsonschema-specifications lark llguidance llvmlite loguru markdown-it-py markupsafe mcp mdurl mistral-common
    modelscope mpmath msgspec multidict networkx ninja numba numpy openai openai-harmony opencv-python-headless
    opentelemetry-api opentelemetry-sdk packaging partial-json-parser pillow pip prometheus-client propcache protobuf
    psutil py-cpuinfo pybase64 pycountry pycparser pydantic pydantic-core pydantic-settings pygments pyjwt python-dotenv
    python-multipart pyyaml pyzmq referencing regex requests rich rpds-py safetensors sentencepiece sentry-sdk
    setproctitle setuptools shellingham six sniffio starlette sympy tiktoken timm tokenizers torch torchaudio
    torchvision tqdm transformers triton typer typing-extensions typing-inspection urllib3 uvicorn uvloop vllm
    watchfiles websockets xgrammar yarl
    """.split()  # noqa: SIM905
)
_PACKAGE_OF = {
    **{"attr": "attrs", "bs4": "beautifulsoup4", "cpuinfo": "py-cpuinfo", "cv2": "opencv-python-headless"},
    **{"dateutil": "python-dateutil", "dns": "dnspython", "dotenv": "python-dotenv", "google": "protobuf"},
    **{"grpc": "grpcio", "jwt": "pyjwt", "markdown_it": "markdown-it-py", "megatron": "megatron-core"},
    **{"opentelemetry": "opentelemetry-api", "PIL": "pillow", "pkg_resources": "setuptools"},
    **{"antlr4": "antlr4-python3-runtime", "sklearn": "scikit-learn", "yaml": "pyyaml", "zmq": "pyzmq"},
}


def package_of(module: str) -> str:
    """Names the package that provides a module. For an unknown one it guesses the module's own name."""
    return _PACKAGE_OF.get(module, canonical(module))
