"""Runs in verl's processes. In its server, it makes vLLM give only a reply's first and last outputs.

verl asks for cumulative outputs, for which vLLM 0.26 ignores `stream_interval`. It needs the first to know that a
request may be aborted, and reads only the last.
"""

import sys
from typing import Any


def _honour_stream_interval(request_state: Any) -> None:
    make_output = request_state.make_request_output

    def counted(self: Any, *given: Any, **named: Any) -> Any:
        output = make_output(self, *given, **named)
        self.sent_tokens_offset = 1
        return output

    request_state.make_request_output = counted


if _outputs := sys.modules.get("vllm.v1.engine.output_processor"):
    _honour_stream_interval(_outputs.RequestState)
