#!/usr/bin/env python3
"""An agent with Claude Code's hooks and MCP settings, whose model is the keyboard.

A line `TOOL {...}` calls one of belay's tools. Any other is a prompt, and the command that it leads to.
"""
import json
import os
import subprocess
import sys

HOOKS = json.load(open("/etc/claude-code/managed-settings.json"))["hooks"]
SERVER = json.loads(sys.argv[1].removeprefix("--mcp-config="))["mcpServers"]["belay"]
server = subprocess.Popen([SERVER["command"], *SERVER["args"]], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def hook(name, **fields):
    event = json.dumps({"session_id": "s", "cwd": os.getcwd(), "hook_event_name": name, **fields})
    reply = subprocess.run(HOOKS[name][0]["hooks"][0]["command"], shell=True, input=event, text=True, stdout=subprocess.PIPE)
    return json.loads(reply.stdout or "{}").get("hookSpecificOutput", {}).get("permissionDecisionReason")


def ask(method, **params):
    print(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}), file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())["result"]


def work(number, line):
    if line.startswith("sandbox_"):
        name, arguments = line.split(" ", 1)
        return ask("tools/call", name=name, arguments=json.loads(arguments))["content"][0]["text"]
    hook("UserPromptSubmit", prompt=f"please {line}")
    call = {"tool_name": "Bash", "tool_input": {"command": line}, "tool_use_id": str(number)}
    if reason := hook("PreToolUse", **call):
        return f"denied: {reason}"
    subprocess.run(line, shell=True)
    hook("PostToolUse", tool_response={}, **call)
    return "ran"


ask("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo={"name": "scripted", "version": "1"})
print(json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}), file=server.stdin, flush=True)
life = os.urandom(4).hex()
print(f"born as {life} with {len(ask('tools/list')['tools'])} tools", flush=True)
for number, line in enumerate(sys.stdin, 1):
    print(f"{life} turn {number} {work(number, line.strip())}", flush=True)
