//! The dialog that shows the plan of a rewind, undo, reject, restore or redo, and lets the user adjust it.

use belay_base::error::{Error, Remedy, Result};
use belay_base::path::TreePath;
use belay_history::sandbox::Sandbox;
use belay_undo::plan::Plan;
use belay_undo::request::{Goal, Request};
use belay_view::preview;
use crossterm::event::{KeyCode, KeyEvent};
use tui_input::Input;
use tui_input::backend::crossterm::EventHandler;

use super::{Cursor, Operation};

pub(crate) const PICKER_ROWS: u16 = 6;

/// Something that the user can tick or untick.
#[derive(Clone, PartialEq)]
pub(crate) enum Tick {
    /// Take this path back. It is ticked at first.
    Path(TreePath),
    Overwrite,
    FilesOnly,
    Force,
    Discard(TreePath),
}

pub(crate) struct Confirming {
    pub(crate) sandbox: Sandbox,
    /// The request's goal is fixed when the dialog opens, so timeline rows that arrive later cannot change it.
    pub(crate) request: Request,
    /// The latest plan received, with the request that it was made for.
    pub(crate) plan: Option<(Request, Result<Box<Plan>>)>,
    /// Why the request was not applied, if it has been tried.
    pub(crate) refusal: Option<Error>,
    pub(crate) note: Input,
    /// The paths, and then the ways past a refusal. Nothing leaves this list while the dialog is open.
    pub(crate) ticks: Vec<Tick>,
    pub(crate) cursor: Cursor,
}

impl Confirming {
    /// Creates the dialog without a plan. A query fetches the plan afterwards.
    pub(super) fn new(sandbox: Sandbox, mut request: Request, refusal: Option<Error>) -> Box<Self> {
        let note = request.options.note.take().unwrap_or_default().into();
        let kept = request.choice.keep.iter().cloned().map(Tick::Path);
        let mut own = Self {
            sandbox,
            ticks: kept.collect(),
            request,
            plan: None,
            refusal,
            note,
            cursor: Cursor::default(),
        };
        let chosen =
            [Tick::Overwrite, Tick::FilesOnly, Tick::Force].into_iter().filter(|tick| own.is_ticked(tick));
        own.offer(Vec::from_iter(chosen.chain(own.refusal.iter().flat_map(|error| own.ways_past(error)))));
        Box::new(own)
    }

    pub(super) fn receive(&mut self, request: Request, plan: Result<Box<Plan>>) {
        if request != self.request {
            return;
        }
        // The plan has found out which step is the last one.
        plan.iter().for_each(|plan| self.request.goal = plan.request.goal.clone());
        let is_one_file = matches!(self.request.goal, Goal::Lines(_));
        let can_keep =
            |plan: &&Plan| !is_one_file && (plan.has_effect && !plan.is_rewind || !plan.conflicts.is_empty());
        let paths = plan.as_deref().into_iter().filter(can_keep).flat_map(preview::planned_paths);
        let is_keepable = |path: &TreePath| {
            !self.sandbox.capabilities().saves_system_files
                || self.sandbox.folders().iter().any(|own| path.starts_with(&own.place))
        };
        let mut ticks = Vec::from_iter(paths.filter(is_keepable).map(Tick::Path));
        let obstacles = match &plan {
            Ok(plan) => vec![
                plan.obstacle(),
                plan.preview
                    .as_ref()
                    .map_or_else(|error| Some(error.clone()), |preview| preview.refusal.clone()),
            ],
            Err(error) => vec![Some(error.clone())],
        };
        ticks.extend(obstacles.iter().flatten().flat_map(|error| self.ways_past(error)));
        let is_whole = plan.as_ref().is_ok_and(|plan| plan.is_rewind)
            && matches!(self.request.goal, Goal::Undo(_) | Goal::Reject(_));
        ticks.extend((is_whole && !self.sandbox.folders().is_empty()).then_some(Tick::FilesOnly));
        self.plan = Some((self.request.clone(), plan));
        self.offer(ticks);
    }

    fn ways_past(&self, error: &Error) -> Vec<Tick> {
        match error.remedy() {
            Some(Remedy::FilesOnlyOrOverwrite) if !self.sandbox.folders().is_empty() => {
                vec![Tick::FilesOnly, Tick::Overwrite]
            }
            Some(Remedy::KeepOrOverwrite(_) | Remedy::FilesOnlyOrOverwrite) => vec![Tick::Overwrite],
            Some(Remedy::StopOrForce) => vec![Tick::Force],
            Some(Remedy::DiscardOr(path, _)) => vec![Tick::Discard(path.clone())],
            Some(Remedy::Advice(_) | Remedy::Flag { .. }) | None => Vec::new(),
        }
    }

    fn offer(&mut self, mut ticks: Vec<Tick>) {
        let (selected, known) = (self.ticks.get(self.cursor.at).cloned(), self.ticks.len());
        let paths = std::collections::HashSet::<TreePath>::from_iter(
            self.ticks.iter().filter_map(Tick::path).cloned(),
        );
        ticks.retain(|tick| tick.path().is_none_or(|path| !paths.contains(path)));
        for tick in ticks {
            self.ticks.extend((tick.path().is_some() || !self.ticks.contains(&tick)).then_some(tick));
        }
        if self.ticks.len() > known {
            self.ticks.sort_by_key(|tick| tick.path().is_none());
            self.cursor.at = self.ticks.iter().position(|tick| Some(tick) == selected.as_ref()).unwrap_or(0);
            self.cursor.reveal(PICKER_ROWS, self.ticks.len());
        }
    }

    pub(super) fn is_planned(&self) -> bool {
        self.plan.as_ref().is_some_and(|(request, _)| *request == self.request)
    }

    pub(crate) fn shown(&self) -> Option<&Plan> {
        self.plan.as_ref()?.1.as_deref().ok()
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

    pub(crate) fn is_ticked(&self, tick: &Tick) -> bool {
        let Request { choice, options, .. } = &self.request;
        match tick {
            Tick::Path(path) => !choice.keep.contains(path),
            Tick::Overwrite => choice.overwrite,
            Tick::FilesOnly => choice.files_only,
            Tick::Force => options.force,
            Tick::Discard(path) => options.discard.contains(path),
        }
    }

    fn toggle(&mut self, tick: Tick) {
        let Request { choice, options, .. } = &mut self.request;
        let flip = |paths: &mut Vec<TreePath>, path: TreePath| match paths.iter().position(|own| *own == path)
        {
            Some(index) => drop(paths.remove(index)),
            None => paths.push(path),
        };
        match tick {
            Tick::Path(path) => flip(&mut choice.keep, path),
            Tick::Overwrite => choice.overwrite ^= true,
            Tick::FilesOnly => choice.files_only ^= true,
            Tick::Force => options.force ^= true,
            Tick::Discard(path) => flip(&mut options.discard, path),
        }
    }

    pub(super) fn press(&mut self, key: KeyEvent) {
        // A note does not begin with a space, so that key ticks until the note is begun.
        let is_ticking =
            key.code == KeyCode::Tab || (key.code == KeyCode::Char(' ') && self.note.value().is_empty());
        match key.code {
            _ if is_ticking => {
                self.ticks.get(self.cursor.at).cloned().into_iter().for_each(|tick| self.toggle(tick))
            }
            KeyCode::BackTab if self.ticks.contains(&Tick::Overwrite) => self.toggle(Tick::Overwrite),
            KeyCode::Up | KeyCode::Down => {
                let last = self.ticks.len().saturating_sub(1);
                // Going up from the first path leads straight to the choices below a long list.
                self.cursor.at = if key.code == KeyCode::Up {
                    self.cursor.at.checked_sub(1).unwrap_or(last)
                } else {
                    (self.cursor.at + 1).min(last)
                };
                self.cursor.reveal(PICKER_ROWS, self.ticks.len());
            }
            _ => _ = self.note.handle_event(&crossterm::event::Event::Key(key)),
        }
    }
}

impl Tick {
    pub(crate) fn path(&self) -> Option<&TreePath> {
        if let Self::Path(path) = self { Some(path) } else { None }
    }
}
