//! The dialog that shows the plan of a rewind, undo, reject, restore or redo, and lets the user adjust it.

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_catalog::checkpoints::Checkpoint;
use belay_history::sandbox::Sandbox;
use belay_undo::plan::Plan;
use belay_undo::request::{Goal, Request};
use belay_view::preview;
use crossterm::event::{KeyCode, KeyEvent};
use tui_input::Input;
use tui_input::backend::crossterm::EventHandler;

use super::Cursor;
use crate::jobs::Operation;

pub(crate) const PICKER_ROWS: u16 = 6;

pub(crate) struct Confirming {
    pub(crate) sandbox: Sandbox,
    /// The request's goal is fixed when the dialog opens, so timeline rows that arrive later cannot change it.
    pub(crate) request: Request,
    pub(crate) target: Checkpoint,
    /// The latest plan received, with the request that it was made for.
    pub(crate) plan: Option<(Request, Result<Box<Plan>>)>,
    pub(crate) note: Input,
    /// The list of paths and its cursor, while the user chooses paths to keep.
    pub(crate) picker: Option<(Vec<TreePath>, Cursor)>,
}

impl Confirming {
    /// Creates the dialog without a plan. A query fetches the plan afterwards.
    pub(super) fn new(sandbox: Sandbox, goal: Goal, target: Checkpoint) -> Box<Self> {
        Box::new(Self {
            sandbox,
            request: Request::new(goal),
            target,
            plan: None,
            note: Input::default(),
            picker: None,
        })
    }

    pub(super) fn of_plan(sandbox: Sandbox, plan: Box<Plan>) -> Box<Self> {
        let mut request = plan.request.clone();
        let note = request.options.note.take().unwrap_or_default().into();
        let mut own = Self {
            sandbox,
            request: request.clone(),
            target: plan.target.clone(),
            plan: None,
            note,
            picker: None,
        };
        own.receive(request, Ok(plan));
        Box::new(own)
    }

    pub(super) fn receive(&mut self, request: Request, plan: Result<Box<Plan>>) {
        if request == self.request {
            self.plan = Some((request, plan));
            if self.shown().is_some_and(|plan| !plan.conflicts.is_empty()) {
                self.open_picker();
            }
        }
    }

    pub(super) fn is_planned(&self) -> bool {
        self.plan.as_ref().is_some_and(|(request, _)| *request == self.request)
    }

    pub(crate) fn shown(&self) -> Option<&Plan> {
        self.plan.as_ref()?.1.as_deref().ok()
    }

    /// Whether the user can choose paths to keep. A rewind of the whole sandbox cannot keep any.
    pub(crate) fn can_keep(&self) -> bool {
        self.shown().is_some_and(|plan| plan.has_effect && !plan.is_rewind || !plan.conflicts.is_empty())
    }

    fn open_picker(&mut self) {
        if self.picker.is_none() && self.can_keep() {
            self.picker = self.shown().map(|plan| (preview::planned_paths(plan), Cursor::default()));
        }
    }

    /// Whether the user may confirm, which requires that the current plan is shown and can be applied. A rewind is
    /// allowed even if planning failed, because a sandbox too broken to read is one that needs a rewind.
    pub(crate) fn can_confirm(&self) -> bool {
        let is_rewind = matches!(self.request.goal, Goal::Rewind(_));
        self.is_planned() && self.shown().map_or(is_rewind, |plan| plan.obstacle().is_none())
    }

    pub(super) fn confirm(mut self) -> Operation {
        self.request.options.note = Some(self.note.value().trim().to_owned()).filter(|text| !text.is_empty());
        Operation::Apply(self.sandbox, Box::new(self.request), self.plan.and_then(|(_, plan)| plan.ok()))
    }

    pub(super) fn press(&mut self, key: KeyEvent) {
        let choice = &mut self.request.choice;
        match (key.code, &mut self.picker) {
            (KeyCode::Tab, None) => self.open_picker(),
            (KeyCode::Tab, Some((paths, cursor))) => {
                let Some(path) = paths.get(cursor.at) else { return };
                match choice.keep.iter().position(|kept| kept == path) {
                    Some(index) => drop(choice.keep.remove(index)),
                    None => choice.keep.push(path.clone()),
                }
            }
            (KeyCode::BackTab, Some(_)) => choice.overwrite ^= true,
            (KeyCode::Up | KeyCode::Down, Some((paths, cursor))) => {
                cursor.step(if key.code == KeyCode::Up { -1 } else { 1 }, paths.len());
                cursor.reveal(PICKER_ROWS, paths.len());
            }
            _ => _ = self.note.handle_event(&crossterm::event::Event::Key(key)),
        }
    }
}
