//! Reads how a tool call ended from each agent's report.

use belay_base::masking::mask_given;
use belay_catalog::steps::StepState;
use serde_json::Value;

use crate::json::text;

/// The most lines that Gemini CLI adds below a command's output. Earlier lines that look the same are the command's.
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
        let (exit_code, output) = if let Some(error) = text(event, &["error", "error_message"]) {
            let is_cut_off = event["failure_type"] == "timeout"
                || error.lines().take(2).any(|line| line.starts_with("Command timed out"));
            state = if is_cut_off { StepState::Interrupted } else { state };
            (code_in(error.lines().next(), "Exit code ").or(Some(1)), error.to_owned())
        } else if let Some(content) = response["llmContent"].as_str() {
            let own = content
                .trim_start_matches("<untrusted_context>")
                .trim_end_matches("</untrusted_context>")
                .trim();
            let trailer = || own.lines().rev().take(GEMINI_TRAILER);
            state = match () {
                () if own.starts_with("Command moved to background")
                    || own.starts_with("Command is running in background") =>
                {
                    StepState::Background
                }
                () if own.starts_with("Command was ")
                    || trailer().any(|line| line.starts_with("Signal: ")) =>
                {
                    StepState::Interrupted
                }
                () => state,
            };
            let code = trailer().find_map(|line| code_in(Some(line), "Exit Code: "));
            (code.or(Some(response["error"].is_object().into())), content.to_owned())
        } else if let Some(wrapped) = event["tool_output"].as_str() {
            let inner: Value = serde_json::from_str(wrapped).unwrap_or_default();
            (inner["exitCode"].as_i64().map_or(Some(0), |code| code.try_into().ok()), joined(&inner))
        } else if let Some(output) = response.as_str().or(event["output"].as_str()) {
            (None, output.to_owned())
        } else {
            (Some(0), joined(response))
        };
        let is_background =
            ["run_in_background", "is_background"].iter().any(|name| event["tool_input"][name] == true)
                || response["backgroundTaskId"].is_string()
                || event["tool_name"] == "Monitor";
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
    ] {
        let outcome = Outcome::of(&event);
        assert_eq!((outcome.state, outcome.exit_code), (state, code), "{event}");
    }
}
