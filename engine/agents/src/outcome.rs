//! Reads how a tool call ended from each agent's report.

use belay_base::masking::mask_given;
use belay_catalog::steps::StepState;
use serde_json::Value;

use crate::json::text;

/// The most lines that Gemini CLI and Qwen Code add below a command's output. Earlier lines that look the same are the command's.
const GEMINI_TRAILER: usize = 6;

#[derive(Clone, Debug)]
pub struct Outcome {
    pub exit_code: Option<i32>,
    pub state: StepState,
    pub output: String,
}

impl Outcome {
    pub fn of(event: &Value) -> Self {
        let (response, mut state) = (&event["tool_response"], StepState::Ended);
        // Qwen Code reports a command's failure as an error, in the form that its results have.
        let report = response["llmContent"]
            .as_str()
            .or(text(event, &["error"]).filter(|own| own.starts_with("Command: ")));
        let (exit_code, output) = if let Some(error) =
            text(event, &["error", "error_message"]).filter(|_| report.is_none())
        {
            let is_cut_off = event["failure_type"] == "timeout"
                || error.lines().take(2).any(|line| line.starts_with("Command timed out"));
            state = if is_cut_off { StepState::Interrupted } else { state };
            (code_in(error.lines().next(), "Exit code ").or(Some(1)), error.to_owned())
        } else if let Some(content) = report {
            let own = content
                .trim_start_matches("<untrusted_context>")
                .trim_end_matches("</untrusted_context>")
                .trim();
            let trailer = || own.lines().rev().take(GEMINI_TRAILER);
            state = match () {
                () if own.starts_with("Command moved to background")
                    || own.starts_with("Command is running in background")
                    || own.starts_with("Background shell") =>
                {
                    StepState::Background
                }
                () if own.starts_with("Command was ")
                    || own.starts_with("Command timed out")
                    || trailer()
                        .filter_map(|line| line.strip_prefix("Signal: "))
                        .any(|own| !["0", "(none)"].contains(&own)) =>
                {
                    StepState::Interrupted
                }
                () => state,
            };
            let code = trailer().find_map(|line| code_in(Some(line), "Exit Code: "));
            (code.or(Some(response["error"].is_object().into())), content.to_owned())
        } else if let Some(result) = event["tool_result"]["text_result_for_llm"].as_str() {
            // Copilot CLI ends a command's output with a line about it.
            let last = result.lines().last().unwrap_or_default();
            let code =
                last.strip_suffix('>').and_then(|own| own.rsplit_once(" with exit code ")?.1.parse().ok());
            state =
                if code.is_none() && last.starts_with("<command ") { StepState::Background } else { state };
            (code.or(Some((event["tool_result"]["result_type"] != "success").into())), result.to_owned())
        } else if let Some(wrapped) = event["tool_output"].as_str() {
            let inner: Value = serde_json::from_str(wrapped).unwrap_or_default();
            (inner["exitCode"].as_i64().map_or(Some(0), |code| code.try_into().ok()), joined(&inner))
        } else if let Some(output) = response.as_str().or(event["output"].as_str()) {
            (None, output.to_owned())
        } else {
            (response["exit_code"].as_i64().map_or(Some(0), |code| code.try_into().ok()), joined(response))
        };
        let is_background =
            ["run_in_background", "is_background"].iter().any(|name| event["tool_input"][name] == true)
                || response["backgroundTaskId"].is_string()
                || matches!(event["tool_name"].as_str(), Some("Monitor" | "monitor"));
        let state = match exit_code {
            _ if response["interrupted"] == true || event["is_interrupt"] == true => StepState::Interrupted,
            Some(0) | None if is_background => StepState::Background,
            _ => state,
        };
        let output = mask_given(event["tool_input"]["command"].as_str().unwrap_or_default(), output);
        Self { exit_code: exit_code.filter(|_| state == StepState::Ended), state, output }
    }
}

fn joined(object: &Value) -> String {
    Vec::from_iter(["output", "stdout", "stderr"].iter().filter_map(|name| text(object, &[name]))).join("\n")
}

fn code_in(line: Option<&str>, prefix: &str) -> Option<i32> {
    line?.strip_prefix(prefix)?.trim().parse().ok()
}

#[test]
fn a_call_that_did_not_run_to_its_end_has_no_exit_code() {
    use StepState::{Background, Ended, Interrupted};
    use serde_json::json;
    let copilot =
        |text: &str| json!({"tool_result": {"result_type": "success", "text_result_for_llm": text}});
    let gemini = |text: &str| json!({"tool_response": {"llmContent": format!("<untrusted_context>\n{text}\n</untrusted_context>")}});
    for (event, state, code) in [
        (gemini("Output: x\nExit Code: 2\nBackground PIDs: 9\nProcess Group PGID: 7"), Ended, Some(2)),
        (gemini("Output: Command was fine\nProcess Group PGID: 7"), Ended, Some(0)),
        (gemini("Output: x\nSignal: 9\nProcess Group PGID: 7"), Interrupted, None),
        (gemini("Command was cancelled by user before it could complete."), Interrupted, None),
        (gemini("Command was automatically cancelled because it exceeded the timeout"), Interrupted, None),
        (gemini("Command moved to background (PID: 7). Output hidden."), Background, None),
        (
            json!({"tool_response": {"stdout": "", "backgroundTaskId": "b1", "timedOutAfterMs": 5}}),
            Background,
            None,
        ),
        (json!({"tool_name": "Monitor", "tool_response": {"taskId": "b1"}}), Background, None),
        (json!({"error": "Exit code 143\nCommand timed out after 1s"}), Interrupted, None),
        (json!({"error": "Exit code 3\nno"}), Ended, Some(3)),
        (
            json!({"error": "Command: x\nOutput: no\nExit Code: 3\nSignal: (none)\nProcess Group PGID: (none)"}),
            Ended,
            Some(3),
        ),
        (gemini("Command: x\nOutput: yes\nExit Code: 0\nSignal: 0\nProcess Group PGID: 7"), Ended, Some(0)),
        (copilot("no\n<shellId: 0 completed with exit code 3>"), Ended, Some(3)),
        (copilot("<command started in detached background with shellId: 1>"), Background, None),
        (copilot("x\n<command with shellId: 2 is still running after 30 seconds.>"), Background, None),
        (json!({"tool_response": {"output": "no", "exit_code": 3}}), Ended, Some(3)),
        (json!({"tool_response": {"exit_code": null, "interrupted": true}}), Interrupted, None),
    ] {
        let outcome = Outcome::of(&event);
        assert_eq!((outcome.state, outcome.exit_code), (state, code), "{event}");
    }
}
