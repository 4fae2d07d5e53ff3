// belay's plugin for opencode. It reports each prompt and tool call to belay, which saves a checkpoint around the call.
// `belay hook install opencode` writes this file, and `belay hook remove opencode` deletes it.
import { spawn } from "node:child_process";

const COMMAND = BELAY_HOOK_COMMAND;
// The user's, the project's and the system's copies may all be loaded. Only the first one for a directory reports.
const reporting = (globalThis[Symbol.for("belay.reporting")] ??= new Set());

/** Runs belay's hook, and returns its reply. If that fails, nothing is blocked. */
function callHook(event) {
  return new Promise((resolve) => {
    const hook = spawn("/bin/sh", ["-c", COMMAND], { stdio: ["pipe", "pipe", "ignore"] });
    let reply = "";
    hook.stdout.setEncoding("utf8").on("data", (text) => (reply += text));
    hook.on("close", () => resolve(reply)).on("error", () => resolve(""));
    hook.stdin.on("error", () => {}).end(JSON.stringify(event));
  }).then(JSON.parse).catch(() => ({}));
}

export const Belay = async ({ client, directory }) => {
  if (reporting.has(directory)) return {};
  reporting.add(directory);
  const parents = new Map(); // of the sessions of subagents
  const lastWords = new Map();
  const openCalls = new Set();
  // opencode does not wait for its `event` handlers, so a queue keeps the reports in order.
  let queue = Promise.resolve();

  async function report(name, session, fields) {
    let root = session;
    while (parents.has(root)) root = parents.get(root);
    const agent_id = root === session ? undefined : session;
    const event = { hook_event_name: name, session_id: root, agent_id, cwd: directory, ...fields };
    const reply = await (queue = queue.then(() => callHook(event)));
    const message = reply.systemMessage;
    if (message) client.tui.showToast({ body: { message, variant: "warning" } }).catch(() => {});
    return reply.hookSpecificOutput ?? {};
  }

  return {
    async config(config) {
      const command = process.env.BELAY_MCP_SERVER;
      if (command) config.mcp = { ...config.mcp, belay: { type: "local", command: JSON.parse(command), timeout: 600000 } };
    },

    async "chat.message"({ sessionID }, { parts }) {
      const typed = parts.filter((part) => part.type === "text" && !part.synthetic);
      if (parents.has(sessionID) || typed.length === 0) return;
      const prompt = typed.map((part) => part.text).join("\n");
      const { additionalContext: text } = await report("UserPromptSubmit", sessionID, { prompt });
      if (text) parts.push({ ...typed[0], id: `${parts.at(-1).id}b`, text, synthetic: true });
    },

    async "tool.execute.before"({ tool, sessionID, callID }, { args }) {
      const reply = await report("PreToolUse", sessionID, { tool_name: tool, tool_input: args, tool_use_id: callID });
      if (reply.permissionDecision === "deny") throw new Error(reply.permissionDecisionReason);
      openCalls.add(callID);
    },

    async "tool.execute.after"({ tool, sessionID, callID, args }, result) {
      openCalls.delete(callID);
      // A command that was stopped has the exit code `null`.
      const exit = result?.metadata?.exit;
      const tool_response = { output: result?.output, exit_code: exit, interrupted: exit === null };
      const call = { tool_name: tool, tool_input: args, tool_use_id: callID, tool_response };
      const { additionalContext: text } = await report("PostToolUse", sessionID, call);
      if (text && Array.isArray(result?.content)) result.content.push({ type: "text", text });
      else if (text && result) result.output += `\n\n${text}`;
    },

    async "experimental.text.complete"({ sessionID }, { text }) {
      lastWords.set(sessionID, text);
    },

    async event({ event: { type, properties } }) {
      const { sessionID, info, part, error } = properties ?? {};
      if (type.startsWith("session.") && info?.parentID) parents.set(info.id, info.parentID);
      if (part?.state?.status === "error" && openCalls.delete(part.callID)) {
        const call = { tool_name: part.tool, tool_input: part.state.input, tool_use_id: part.callID };
        await report("PostToolUseFailure", part.sessionID, { ...call, error: part.state.error });
      }
      if (!sessionID || parents.has(sessionID)) return;
      if (type === "session.created") await report("SessionStart", sessionID);
      if (error?.name === "MessageAbortedError") await report("Interrupt", sessionID);
      if (type === "session.idle") {
        const last_assistant_message = lastWords.get(sessionID);
        lastWords.delete(sessionID);
        await report("Stop", sessionID, { last_assistant_message });
      }
    },

    async dispose() {
      reporting.delete(directory);
      await queue;
    },
  };
};
