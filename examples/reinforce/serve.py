"""Samples continuations from a language model over HTTP: `serve.py MODEL PORT`."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoModelForCausalLM

model, in_use = AutoModelForCausalLM.from_pretrained(sys.argv[1]).eval(), threading.Lock()


class Handler(BaseHTTPRequestHandler):
    def answer(self, value: object) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def do_GET(self) -> None:
        self.answer("ok")

    def do_POST(self) -> None:
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with in_use:
            if self.path == "/weights":
                model.load_state_dict(torch.load(asked), strict=False)
                return self.answer("loaded")
            prompts = torch.tensor(asked)
            samples = model.generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                do_sample=True,
                min_new_tokens=8,
                max_new_tokens=8,
                pad_token_id=0,
            )
        self.answer(samples.tolist())


ThreadingHTTPServer(("", int(sys.argv[2])), Handler).serve_forever()
