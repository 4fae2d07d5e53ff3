//! Dialogs, which open over the panes and receive the keys.

use std::path::Path;

use belay_base::error::Error;
use belay_base::ids::{CheckpointNumber, CommentNumber};
use belay_base::names::{CheckpointId, SandboxName};
use belay_engine::comments::Lines;
use belay_engine::real_home::HomePlan;
use belay_history::sandbox::Sandbox;
use belay_view::Needle;
use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use tui_input::backend::crossterm::EventHandler;
use tui_input::{Input, InputRequest};

use super::{App, Confirming, Effect, Errand, Operation, Picker, Trial, Versions};
use crate::keys::Action;

const MAX_PASTE: usize = 1000;

pub(crate) enum Dialog {
    Confirm(Box<Confirming>),
    Versions(Versions),
    /// The preview of an apply to the real home.
    ApplyHome(Sandbox, Box<HomePlan>),
    Ask(Question, Input),
    Pick(Picker),
    /// The list of keys, with the number of rows that it is scrolled by.
    Help(usize),
    Failure(Error),
}

pub(crate) enum Question {
    Search,
    Encoding,
    NewLabel(Sandbox),
    Relabel(Sandbox, CheckpointNumber),
    ForkName(Sandbox, CheckpointId),
    FolderName,
    ContainerName,
    MachineName,
    /// A new comment on these lines, whose first few are given.
    Comment(Lines, Vec<String>),
    Reword(CommentNumber),
    Check(Sandbox, Trial),
}

impl Dialog {
    pub(super) fn track(directory: &Path) -> Self {
        Self::Ask(Question::FolderName, SandboxName::suggest(directory).as_str().into())
    }

    fn input(&mut self) -> Option<&mut Input> {
        match self {
            Self::Confirm(confirming) => Some(&mut confirming.note),
            Self::Ask(_, input) => Some(input),
            Self::Pick(picker) => Some(&mut picker.query),
            Self::Help(_) | Self::Failure(_) | Self::Versions(_) | Self::ApplyHome(..) => None,
        }
    }

    /// Inserts pasted text into the input. Control characters become spaces, so a line break cannot confirm.
    pub(super) fn paste(&mut self, text: &str) {
        if let Some(input) = self.input() {
            for c in text.trim().chars().take(MAX_PASTE) {
                input.handle(InputRequest::InsertChar(if c.is_control() { ' ' } else { c }));
            }
        }
        if let Self::Pick(picker) = self {
            picker.refresh();
        }
    }
}

impl App {
    pub(super) fn key_in_dialog(&mut self, mut dialog: Dialog, key: KeyEvent) {
        if key.code == KeyCode::Esc
            || (key.code, key.modifiers) == (KeyCode::Char('c'), KeyModifiers::CONTROL)
        {
            return;
        }
        let action = self.setup.keymap.action(key.into());
        if let Dialog::Versions(versions) = dialog {
            return self.act_on_versions(versions, action);
        }
        match (&mut dialog, key.code) {
            _ if action == Some(Action::Suspend) && !key.modifiers.is_empty() => {
                self.effects.push(Effect::Suspend)
            }
            (Dialog::Help(scrolled), _) => {
                match action.and_then(|action| self.distance(action, self.areas().body.height)) {
                    Some(by) => {
                        *scrolled = scrolled.saturating_add_signed(by).min(super::help_overflow(self))
                    }
                    None => return,
                }
            }
            // Keep the error open until Enter. Keys meant for a dialog that failed to open must not
            // reach the program in the terminal pane.
            (Dialog::Failure(_), code) if self.attached.is_some() && code != KeyCode::Enter => {}
            (Dialog::Failure(_), _) => return,
            // The note would be lost if the operation were refused.
            (Dialog::Confirm(_), KeyCode::Enter) if let Some(busy) = &self.busy => {
                self.warn(format!("still {}; confirm when that is done", busy.activity))
            }
            (Dialog::Confirm(confirming), KeyCode::Enter) if !confirming.can_confirm() => {}
            (Dialog::ApplyHome(_, plan), KeyCode::Tab | KeyCode::BackTab | KeyCode::Char(' ')) => {
                plan.request.overwrite ^= !plan.conflicts.is_empty()
            }
            (Dialog::ApplyHome(_, plan), KeyCode::Enter) if plan.is_empty() => return,
            (Dialog::ApplyHome(_, plan), KeyCode::Enter) if plan.obstacle().is_some() => {}
            (_, KeyCode::Enter) => return self.confirm(dialog),
            (Dialog::Confirm(confirming), _) => confirming.press(key),
            (Dialog::Pick(picker), _) => picker.press(key),
            (other, _) => {
                _ = other.input().and_then(|input| input.handle_event(&crossterm::event::Event::Key(key)))
            }
        }
        self.dialog = Some(dialog);
    }

    fn confirm(&mut self, dialog: Dialog) {
        let text = |input: &Input| Some(input.value().trim().to_owned()).filter(|text| !text.is_empty());
        let operation = match dialog {
            Dialog::Confirm(confirming) => Ok(confirming.confirm()),
            Dialog::Ask(Question::NewLabel(sandbox), label) => {
                Ok(Operation::Checkpoint(sandbox, text(&label)))
            }
            Dialog::Ask(Question::Relabel(sandbox, number), label) => {
                Ok(Operation::Label(sandbox, number, text(&label).unwrap_or_default()))
            }
            Dialog::Ask(Question::ForkName(sandbox, from), name) => {
                name.value().trim().parse().map(|name| Operation::Fork(sandbox, from.number(), name))
            }
            Dialog::ApplyHome(sandbox, plan) => Ok(Operation::ApplyHome(sandbox, plan)),
            Dialog::Ask(Question::ContainerName, name) => name.value().trim().parse().map(|name| {
                Operation::CreateContainer(name, self.setup.directory.clone().unwrap_or_default())
            }),
            Dialog::Ask(Question::MachineName, name) => {
                name.value().trim().parse().map(Operation::CreateMachine)
            }
            Dialog::Ask(Question::FolderName, name) => name
                .value()
                .trim()
                .parse()
                .map(|name| Operation::Track(name, self.setup.directory.clone().unwrap_or_default())),
            Dialog::Ask(Question::Encoding, label) => {
                return match text(&label).map(|label| label.parse()).transpose() {
                    Ok(encoding) => self.encoding = encoding.unwrap_or_default(),
                    Err(error) => self.dialog = Some(Dialog::Failure(error)),
                };
            }
            Dialog::Ask(Question::Search, query) => {
                self.needle = Needle::new(query.value());
                if self.needle.is_some() {
                    self.act(Action::Next);
                }
                return;
            }
            Dialog::Pick(picker) => return self.pick(picker),
            Dialog::Ask(Question::Comment(lines, _), comment) => {
                self.stream_mut().into_iter().for_each(|stream| stream.anchor = None);
                let Some(text) = text(&comment) else { return };
                return self.send_errand(Errand::AddComment(lines, text));
            }
            Dialog::Ask(Question::Reword(number), comment) => {
                return self.send_errand(Errand::RewordComment(number, text(&comment).unwrap_or_default()));
            }
            Dialog::Ask(Question::Check(sandbox, trial), line) => {
                let Some(line) = text(&line) else { return };
                self.begin_check(&line);
                Ok(Operation::Check(sandbox, trial, line))
            }
            Dialog::Help(_) | Dialog::Failure(_) | Dialog::Versions(_) => return,
        };
        match operation {
            Ok(operation) => self.operate(operation),
            Err(error) => self.dialog = Some(Dialog::Failure(error)),
        }
    }
}
