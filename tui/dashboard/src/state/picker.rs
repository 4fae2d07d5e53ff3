//! The dialog that picks one of many things by a fuzzy name: an action, a file, or a condition for the timeline.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use tui_input::Input;
use tui_input::backend::crossterm::EventHandler;

use super::filtering::Condition;
use super::{App, Cursor, Dialog, Landing, Pane, Tab};
use crate::keys::{ACTIONS, Action};

#[derive(Clone)]
pub(crate) enum Pick {
    Action(Action),
    /// A file of the stream, by its path.
    File(String),
    Condition(Condition),
}

pub(crate) struct Choice {
    pub(crate) label: String,
    /// What is shown on the right.
    pub(crate) remark: String,
    pub(crate) pick: Pick,
}

pub(crate) struct Picker {
    pub(crate) title: &'static str,
    pub(crate) query: Input,
    pub(crate) cursor: Cursor,
    pub(crate) choices: Vec<Choice>,
    /// The indices of the choices that match the query, best first.
    pub(crate) matches: Vec<usize>,
    /// Whether the last choice stands for the query itself, as a path.
    takes_path: bool,
}

impl Picker {
    pub(super) fn dialog(title: &'static str, choices: Vec<Choice>, takes_path: bool) -> Dialog {
        let mut picker = Self {
            title,
            query: Input::default(),
            cursor: Cursor::default(),
            choices,
            matches: Vec::new(),
            takes_path,
        };
        picker.choices.extend(takes_path.then(|| Self::path_choice("")));
        picker.refresh();
        Dialog::Pick(picker)
    }

    fn path_choice(text: &str) -> Choice {
        Choice {
            label: format!("path {text}"),
            remark: String::new(),
            pick: Pick::Condition(Condition::TypedPath(text.to_owned())),
        }
    }

    pub(super) fn refresh(&mut self) {
        let (query, fixed) = (self.query.value().trim(), self.choices.len() - usize::from(self.takes_path));
        self.cursor = Cursor::default();
        if query.is_empty() {
            return self.matches = (0..fixed).collect();
        }
        let text = |choice: &Choice| match choice.pick {
            Pick::Action(action) => format!("{} {}", choice.label, action.entry().name),
            _ => choice.label.clone(),
        };
        let found = frizbee::Matcher::from_query(query, &frizbee::Config::default())
            .match_list(&Vec::from_iter(self.choices[..fixed].iter().map(text)));
        self.matches = found.into_iter().map(|found| found.index as usize).collect();
        if self.takes_path {
            self.choices[fixed] = Self::path_choice(query.strip_prefix("path ").unwrap_or(query));
            self.matches.push(fixed);
        }
    }

    pub(super) fn press(&mut self, key: KeyEvent) {
        match (key.code, key.modifiers) {
            (KeyCode::Up, _) | (KeyCode::Char('p'), KeyModifiers::CONTROL) => {
                self.cursor.step(-1, self.matches.len())
            }
            (KeyCode::Down, _) | (KeyCode::Char('n'), KeyModifiers::CONTROL) => {
                self.cursor.step(1, self.matches.len())
            }
            _ if self
                .query
                .handle_event(&crossterm::event::Event::Key(key))
                .is_some_and(|change| change.value) =>
            {
                self.refresh()
            }
            _ => {}
        }
    }
}

impl App {
    pub(super) fn show_palette(&mut self) {
        let offered =
            ACTIONS.iter().filter(|entry| self.allows(entry.action) && !entry.action.is_for_terminal());
        let choices = offered.map(|entry| Choice {
            label: entry.description.to_owned(),
            remark: self.setup.keymap.keys(entry.action).join(" "),
            pick: Pick::Action(entry.action),
        });
        self.dialog = Some(Picker::dialog("Actions", choices.collect(), false));
    }

    pub(super) fn show_files(&mut self) {
        let Some(stream) = self.stream().filter(|stream| !stream.is_empty() && !self.is_comparing()) else {
            return self.warn("no file changed here");
        };
        let choice = |file: usize| {
            let label = stream.tree.diff.files[file].path.to_string();
            Choice {
                remark: stream.why_folded(file).unwrap_or_default().to_owned(),
                pick: Pick::File(label.clone()),
                label,
            }
        };
        let files = (0..stream.tree.nodes.len()).filter_map(|node| stream.tree.file_at(node));
        self.dialog = Some(Picker::dialog("Go to a file", files.map(choice).collect(), false));
    }

    pub(super) fn pick(&mut self, picker: Picker) {
        match picker.matches.get(picker.cursor.at).map(|&index| picker.choices[index].pick.clone()) {
            Some(Pick::Action(action)) => self.act(action),
            Some(Pick::Condition(condition)) => self.toggle_condition(condition),
            Some(Pick::File(path)) => {
                self.show_tab(Tab::Files);
                (self.focus, self.current.wanted_file) = (Pane::Diff, Some((path, Landing::FirstHunk)));
                self.select_wanted_file();
            }
            None => {}
        }
    }
}
