//! A hook's reply to the agent. A reply never approves a tool call, since that would skip the agent's own prompt for
//! the user's permission.

use std::fmt::Display;

use belay_base::risk::{Effect, Place};
use belay_history::sandbox::Sandbox;
use serde_json::json;

use crate::event::{BEFORE_SKILL, HookEvent, Kind};
use crate::known::Agent;

#[derive(Clone, Debug, PartialEq)]
pub enum HookAnswer {
    Pass,
    /// The agent continues, and shows this text to the user.
    Warn(String),
    /// The agent continues, and gives `text` to the model. It shows the `warning` to the user.
    Tell {
        text: String,
        warning: Option<String>,
    },
    /// The tool is not run, and the model is given this text.
    Deny(String),
    /// No checkpoint could be taken. This is sent as `Deny` if `is_denied` is set, and otherwise as `Warn`.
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

    /// The answer for a conversation whose folder is gone. The agent's directory is in no sandbox, but the call must
    /// not pass silently.
    pub(crate) fn in_lost_folder(&self, sandbox: &Sandbox) -> HookAnswer {
        let (name, here) = (&sandbox.name, self.directories[0].display());
        match self.unsaved(format_args!(
            "the folder of {name} is gone; if it is {here} now, run `belay sandbox relocate {name} .` there"
        )) {
            HookAnswer::Unsaved { text, is_denied: true } => HookAnswer::Deny(text),
            HookAnswer::Unsaved { text, .. } => HookAnswer::Warn(text),
            other => other,
        }
    }

    /// Whether the reply to this event can hold text for the model, without denying a call.
    pub(crate) fn can_tell_model(&self) -> bool {
        self.agent.facts().hooks.telling_events.contains(&&*self.name)
    }

    /// The text that the hook prints for `answer`. The hook then exits with code 0.
    pub fn reply(&self, answer: &HookAnswer) -> String {
        let reply = match (self.agent, answer) {
            (_, HookAnswer::Unsaved { text, is_denied }) => {
                return self
                    .reply(&if *is_denied { HookAnswer::Deny } else { HookAnswer::Warn }(text.clone()));
            }
            (_, HookAnswer::Tell { text, warning }) => {
                let plain = self.reply(&warning.clone().map_or(HookAnswer::Pass, HookAnswer::Warn));
                let mut reply = serde_json::from_str(&plain).unwrap_or_else(|_| json!({}));
                if self.agent == Agent::Cursor {
                    let earlier = reply["additional_context"]
                        .as_str()
                        .map(|own| format!("{own}\n\n"))
                        .unwrap_or_default();
                    reply["additional_context"] = format!("{earlier}{text}").into();
                } else {
                    reply["hookSpecificOutput"] =
                        json!({"hookEventName": self.name, "additionalContext": text});
                }
                if self.agent == Agent::Copilot {
                    // Before a call it reads the field above, and otherwise this one.
                    let earlier = reply["additionalContext"]
                        .as_str()
                        .map(|own| format!("{own}\n\n"))
                        .unwrap_or_default();
                    reply["additionalContext"] = format!("{earlier}{text}").into();
                }
                reply
            }
            (Agent::Cursor, HookAnswer::Deny(reason)) => {
                json!({"permission": "deny", "user_message": reason, "agent_message": reason})
            }
            // Cursor treats an empty reply as a refusal, so "allow" is the only way to raise no objection.
            (Agent::Cursor, _) => {
                let mut reply = match self.kind {
                    Kind::Before(_) | Kind::Unreadable { .. } => json!({"permission": "allow"}),
                    Kind::Prompt(_) => json!({"continue": true}),
                    _ => json!({}),
                };
                if let HookAnswer::Warn(text) = answer {
                    reply["user_message"] = format!("belay: {text}").into();
                    // Cursor shows `user_message` only with a denial. After a call, the model can pass the warning on.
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
            // Copilot CLI shows no message of a hook's, so the model is asked to pass it on.
            (Agent::Copilot, HookAnswer::Warn(text)) => {
                let text = format!("belay: {text}. Tell the user at once.");
                json!({"additionalContext": text, "hookSpecificOutput": {"hookEventName": self.name, "additionalContext": text}})
            }
            (_, HookAnswer::Warn(text)) => json!({"systemMessage": format!("belay: {text}")}),
            // With nothing on standard output, Gemini CLI would read standard error.
            (Agent::Gemini, HookAnswer::Pass) => json!({}),
            (_, HookAnswer::Pass) => return String::new(),
        };
        format!("{reply}\n")
    }
}
