"""A scripted model, in the streaming dialects of OpenAI, Gemini and Anthropic.

usage: model.py PORT STEPS.json HEARD.jsonl

A step is {"write": [PATH, TEXT]}, {"run": COMMAND}, or for OpenAI {"say": TEXT}. A command's tool gets the
further arguments in "with". The next step is chosen by counting those in the request, so the server has no state that
a rewind could leave behind. Tool results go to HEARD.jsonl, and the whole last request to HEARD.jsonl.last.
"""
import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PORT, STEPS, HEARD = int(sys.argv[1]), json.load(open(sys.argv[2])), sys.argv[3]
LAST_WORDS = "All done."


def next_step(results, said=0):
    with open(HEARD, "a") as heard:
        heard.writelines(json.dumps(result) + "\n" for result in results[-1:])
    return next(iter(STEPS[len(results) + said :]), {})


def responses(request):
    results = [item["output"] for item in request["input"] if item.get("type", "").endswith("call_output")]
    said = sum(item.get("role") == "assistant" for item in request["input"])
    step, call = next_step(results, said), f"call_{len(results) + said}"
    if "write" in step:
        path, text = step["write"]
        lines = "".join(f"+{line}\n" for line in text.splitlines())
        patch = f"*** Begin Patch\n*** Add File: {path}\n{lines}*** End Patch\n"
        item = {"type": "custom_tool_call", "call_id": call, "name": "apply_patch", "input": patch}
    elif "run" in step:
        arguments = json.dumps({"cmd": step["run"], "login": False, **step.get("with", {})})
        item = {"type": "function_call", "call_id": call, "name": "exec_command", "arguments": arguments}
    else:
        content = [{"type": "output_text", "text": step.get("say", LAST_WORDS)}]
        item = {"type": "message", "role": "assistant", "content": content}
    return [
        {"type": "response.created", "response": {"id": call}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": call}},
    ]


def gemini(request):
    parts = [part for content in request["contents"] for part in content["parts"]]
    step = next_step([part["functionResponse"]["response"] for part in parts if "functionResponse" in part])
    if "write" in step:
        part = {"functionCall": {"name": "write_file", "args": file_arguments(step)}}
    elif "run" in step:
        part = {"functionCall": {"name": "run_shell_command", "args": command_arguments(step)}}
    else:
        part = {"text": LAST_WORDS}
    return [{"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}]


def messages(request):
    blocks = [block for message in request["messages"] for block in message["content"] if isinstance(block, dict)]
    results = [block["content"] for block in blocks if block["type"] == "tool_result"]
    step = next_step(results) if request.get("tools") else {}
    if step:
        name, given = ("Bash", command_arguments(step)) if "run" in step else ("Write", file_arguments(step))
        block = {"type": "tool_use", "id": f"toolu_{len(results)}", "name": name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(given)}
    else:
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": LAST_WORDS}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{len(results)}", "role": "assistant", "model": request["model"], "content": [], "usage": usage}
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use" if step else "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


def chat(request):
    """Several agents speak this dialect, each with its own tools. So the tool is the one that takes these arguments."""
    results = [message["content"] for message in request["messages"] if message["role"] == "tool"]
    step = next_step(results) if request.get("tools") else {}
    delta = {"role": "assistant", "content": LAST_WORDS}
    if step:
        names = ["bash", "run_shell_command"] if "run" in step else ["create", "write", "write_file"]
        tool = next(own["function"] for own in request["tools"] if own.get("function", {}).get("name") in names)
        known = {"description": "a step", "is_background": False}
        if "run" in step:
            known.update(command_arguments(step))
        else:
            known.update(dict.fromkeys(["path", "file_path", "filePath"], step["write"][0]))
            known.update(dict.fromkeys(["content", "file_text"], step["write"][1]))
        given = {name: value for name, value in known.items() if name in tool["parameters"]["properties"]}
        call = {"name": tool["name"], "arguments": json.dumps(given)}
        delta = {"role": "assistant", "tool_calls": [{"index": 0, "id": f"call_{len(results)}", "type": "function", "function": call}]}
    chunk = {"id": f"chat_{len(results)}", "object": "chat.completion.chunk", "model": request["model"]}
    ending = {"index": 0, "delta": {}, "finish_reason": "tool_calls" if step else "stop"}
    return [{**chunk, "choices": [{"index": 0, "delta": delta}]}, {**chunk, "choices": [ending]}]


def command_arguments(step):
    return {"command": step["run"], **step.get("with", {})}


def file_arguments(step):
    return dict(zip(["file_path", "content"], step["write"]))


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if request.get("tools"):
            with open(HEARD + ".last", "w") as last:
                json.dump(request, last)
        dialects = {"/responses": responses, ":streamGenerateContent": gemini, "/messages": messages, "/completions": chat}
        dialect = next((own for end, own in dialects.items() if self.path.split("?")[0].endswith(end)), None)
        if not dialect:
            return self.send_error(404)
        named = lambda event: f"event: {event['type']}\n" if "type" in event else ""
        body = "".join(f"{named(event)}data: {json.dumps(event)}\n\n" for event in dialect(request)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer(("127.0.0.1", PORT), Handler)
print("ready", flush=True)
server.serve_forever()
