//! What a hook writes back. It never says yes: that would skip a question that the agent has for its user.

use std::fmt::Display;

use belay_base::risk::{Effect, Place};
use serde_json::json;

use super::event::{BEFORE_SKILL, Kind};
use super::{Agent, HookEvent};

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum HookAnswer {
    Pass,
    /// The agent goes on, and its user is shown this.
    Warn(String),
    /// The tool is not run, and the model is told this.
    Deny(String),
    /// No checkpoint could be taken. It is one of the two above.
    Unsaved {
        text: String,
        is_denied: bool,
    },
}

impl HookEvent {
    /// The answer when no checkpoint can be taken.
    pub fn unsaved(&self, reason: impl Display) -> HookAnswer {
        let is_denied = matches!(&self.kind, Kind::Before(tool) if tool.judge(Place::anywhere()).1.0.effect == Effect::Destructive);
        let text = match self.kind {
            Kind::Other => return HookAnswer::Pass,
            _ if is_denied => format!(
                "belay did not run this call. It is destructive and could not be undone, because no checkpoint can be \
                 taken: {reason}. Tell the user, and do not try another way."
            ),
            _ if self.is_before_tool() => format!("this step runs unsaved: {reason}"),
            _ => format!("this step is not saved yet: {reason}"),
        };
        HookAnswer::Unsaved { text, is_denied }
    }

    /// For a conversation whose folder is gone. Its directory is in no sandbox, and yet it must not simply pass.
    pub(super) fn in_lost_folder(&self, sandbox: &crate::Sandbox) -> HookAnswer {
        let (name, here) = (&sandbox.name, self.directories[0].display());
        match self.unsaved(format_args!(
            "the folder of {name} is gone; if it is {here} now, run `belay sandbox relocate {name} .` there"
        )) {
            HookAnswer::Unsaved { text, is_denied: true } => HookAnswer::Deny(text),
            HookAnswer::Unsaved { text, .. } => HookAnswer::Warn(text),
            other => other,
        }
    }

    /// What to print, with exit code 0.
    pub fn reply(&self, answer: &HookAnswer) -> String {
        let reply = match (self.agent, answer) {
            (_, HookAnswer::Unsaved { text, is_denied }) => {
                return self
                    .reply(&if *is_denied { HookAnswer::Deny } else { HookAnswer::Warn }(text.clone()));
            }
            (Agent::Cursor, HookAnswer::Deny(reason)) => {
                json!({"permission": "deny", "user_message": reason, "agent_message": reason})
            }
            // Cursor has no other way to say nothing, and takes silence for a refusal.
            (Agent::Cursor, _) => {
                let mut reply = match self.kind {
                    Kind::Before(_) | Kind::Unreadable { .. } => json!({"permission": "allow"}),
                    Kind::Prompt(_) => json!({"continue": true}),
                    _ => json!({}),
                };
                if let HookAnswer::Warn(text) = answer {
                    reply["user_message"] = format!("belay: {text}").into();
                    // Its user sees that only with a denial. After a call, the model can be told.
                    if matches!(self.kind, Kind::After(..)) {
                        reply["additional_context"] = format!("belay: {text}. Tell the user at once.").into();
                    }
                }
                reply
            }
            (Agent::Gemini, HookAnswer::Deny(reason)) => json!({"decision": "deny", "reason": reason}),
            (_, HookAnswer::Deny(reason)) => json!({"hookSpecificOutput": {
                "hookEventName": if self.is_before_skill() { BEFORE_SKILL } else { "PreToolUse" },
                "permissionDecision": "deny",
                "permissionDecisionReason": reason,
            }}),
            (_, HookAnswer::Warn(text)) => json!({"systemMessage": format!("belay: {text}")}),
            // With nothing on standard output, Gemini CLI would read standard error.
            (Agent::Gemini, HookAnswer::Pass) => json!({}),
            (_, HookAnswer::Pass) => return String::new(),
        };
        format!("{reply}\n")
    }
}
