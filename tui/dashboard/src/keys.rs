//! The table of all actions. The key bindings, hint bar, help, palette and the manual's key page are built from it.

use belay_base::sys::abilities::Ability;
use belay_themes::Setting;
use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

pub(super) struct Entry {
    pub(super) action: Action,
    pub(super) group: &'static str,
    /// The action's name in the `[keys]` section of `config.toml`.
    pub(super) name: &'static str,
    defaults: &'static [&'static str],
    /// The action's short label in the hint bar.
    pub(super) hint: &'static str,
    pub(super) description: &'static str,
}

macro_rules! actions {
    ($($group:literal { $($action:ident $name:literal [$($key:literal)*] $hint:literal $description:literal)* })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(super) enum Action { $($($action,)*)* }

        /// One entry for each [`Action`], in the same order.
        pub(super) const ACTIONS: &[Entry] = &[$($(
            Entry { action: Action::$action, group: $group, name: $name, defaults: &[$($key),*], hint: $hint, description: $description },
        )*)*];
    };
}

actions! {
    "Save and go back" {
        Checkpoint "checkpoint" ["c"] "checkpoint" "Take a checkpoint"
        CheckpointLabelled "checkpoint_labelled" ["C"] "" "Take a checkpoint with a label"
        Rewind "rewind" ["r"] "rewind" "Rewind to the selection, after a preview"
        RewindAtOnce "rewind_at_once" ["R"] "" "Rewind at once, unless that undoes outside edits"
        Undo "undo" ["u"] "take back" "Take back what the cursor is on, after a preview"
        Redo "redo" ["U"] "redo" "Redo: take back the last rewind, undo or restore"
        Restore "restore" ["o"] "restore" "Restore the selected file, and nothing else"
        Accept "accept" ["A"] "accept" "Accept the selected run"
        Reject "reject" ["X"] "reject" "Reject the selected run, after a preview"
        Terminal "terminal" ["t"] "terminal" "Go to the agent's terminal, or to a shell"
        Fork "fork" ["f"] "" "Fork a new sandbox from the selection"
        Apply "apply" ["P"] "apply" "Apply a fork to its origin, or a container's home to the real one"
        Label "label" ["L"] "" "Label the selected checkpoint"
        StartOrStop "start_or_stop" ["S"] "" "Start or stop the machine or container"
        Allow "allow" ["a"] "allow" "Allow the refused host selected in the log"
        TrackFolder "track_folder" [] "" "Track this folder"
        CreateContainer "create_container" [] "" "Create a container"
        CreateMachine "create_machine" [] "" "Create a machine"
        RunDemo "run_demo" [] "" "Run the demo"
    }
    "Review" {
        Comment "comment" ["#"] "comment" "Comment on the line for the agent, or edit a comment"
        Viewed "viewed" ["m"] "viewed" "Mark the file as viewed, or as not viewed"
        Edit "edit" ["O"] "edit" "Open the line in your editor"
        Check "check" ["K"] "check" "Run a check on a copy of the selected row"
        Bisect "bisect" ["B"] "bisect" "Find the step that broke a check"
        PastShell "past_shell" ["!"] "" "Open a shell in a copy of the selected row"
    }
    "Move" {
        Down "down" ["j" "down"] "" "Down"
        Up "up" ["k" "up"] "" "Up"
        Left "left" ["h" "left"] "" "Left: pan, or fold a directory or a run"
        Right "right" ["l" "right"] "pan" "Right: pan, or open a directory or a run"
        PageDown "page_down" ["pagedown" "ctrl-d"] "" "A page down"
        PageUp "page_up" ["pageup" "ctrl-u"] "" "A page up"
        First "first" ["g" "home"] "" "To the top"
        Last "last" ["G" "end"] "" "To the bottom"
        Open "open" ["enter"] "open" "Open the selection"
        Back "back" ["esc"] "back" "Go back, or cancel what is running"
    }
    "Panes" {
        FocusSandboxes "sandboxes" ["1"] "" "Go to the sandboxes"
        FocusTimeline "timeline" ["2"] "" "Go to the timeline"
        FocusDetail "detail" ["3"] "" "Go to the details"
        NextPane "next_pane" ["tab"] "" "Next pane"
        PreviousPane "previous_pane" ["backtab"] "" "Previous pane"
        NextTab "next_tab" ["]"] "next tab" "Next tab"
        PreviousTab "previous_tab" ["["] "" "Previous tab"
        Zoom "zoom" ["+"] "zoom" "Give the pane the whole screen"
    }
    "In the terminal" {
        TerminalCheckpoint "terminal_checkpoint" ["f5"] "checkpoint" "Take a checkpoint"
        TerminalUndo "terminal_undo" ["shift-f5"] "undo" "Undo the last step, after a preview"
        ScrollBack "scroll_back" ["alt-pageup"] "scroll" "Scroll back"
        ScrollForward "scroll_forward" ["alt-pagedown"] "" "Scroll forward"
        LeaveTerminal "leave_terminal" ["ctrl-q" "ctrl-f5"] "dashboard" "Return. The program keeps running"
    }
    "Timeline" {
        Mark "mark" ["space"] "compare" "Mark a row or a sandbox, to compare it with the cursor"
        WhatsNew "whats_new" ["i"] "new" "Show what is new since your last look"
        Filter "filter" ["F"] "filter" "Filter by session, actor, path or failure"
        Head "head" ["@"] "" "Jump to head"
        Cross "cross" ["x"] "checkpoint" "Jump from a row to its span, and back"
    }
    "Diff" {
        Next "next" ["n"] "next" "Next hunk or match"
        Previous "previous" ["N"] "" "Previous hunk or match"
        Select "select" ["v"] "select" "Start or end a selection of lines"
        Blame "blame" ["b"] "blame" "Show the step and prompt that wrote each line"
        Jump "jump" ["ctrl-p"] "file" "Jump to a file by a fuzzy name"
        Versions "history" ["H"] "history" "History of the selected file"
        Split "split" ["s"] "split" "Side by side, or unified"
        Wrap "wrap" ["w"] "wrap" "Wrap long lines"
        Whitespace "whitespace" ["W"] "" "Ignore white space"
        Encoding "encoding" ["E"] "" "Read files in another encoding"
        MoreContext "more_context" ["}"] "" "More unchanged lines"
        LessContext "less_context" ["{"] "" "Fewer unchanged lines"
    }
    "Trace" {
        ZoomIn "zoom_in" ["z"] "zoom in" "Zoom in on the selected span"
        ZoomOut "zoom_out" ["Z"] "" "Zoom out"
        NextError "next_error" ["e"] "error" "Next failed span, or next error in the output"
        CriticalPath "critical_path" ["p"] "critical path" "Show the critical path"
    }
    "General" {
        Search "search" ["/"] "search" "Search the pane"
        Palette "palette" [":"] "" "Find an action by name"
        Copy "copy" ["y"] "copy" "Copy the id, command, path, lines or traceparent"
        NextTheme "next_theme" ["T"] "" "Next theme"
        Help "help" ["?"] "help" "Show the keys"
        Suspend "suspend" ["ctrl-z"] "" "Suspend to the shell"
        Quit "quit" ["q" "ctrl-c"] "quit" "Quit. Sandboxes keep running"
    }
}

impl Action {
    pub(super) fn entry(self) -> &'static Entry {
        &ACTIONS[self as usize]
    }

    /// Whether this action can change something, so that `--readonly` disables it.
    pub(super) fn changes_something(self) -> bool {
        [Self::Checkpoint, Self::Comment].iter().any(|own| own.entry().group == self.entry().group)
            || self.is_for_terminal()
    }

    /// What the system must be able to do for this action.
    pub(super) fn need(self) -> Option<Ability> {
        match self {
            Self::CreateMachine => Some(Ability::Machines),
            Self::CreateContainer => Some(Ability::Containers),
            Self::Check | Self::Bisect | Self::PastShell => Some(Ability::FolderCopies),
            _ => None,
        }
    }

    /// Whether this action's default key goes to any other action that the user's settings give it to.
    fn gives_way(self) -> bool {
        self.entry().group == Self::Comment.entry().group
            || self.is_for_terminal()
            || matches!(
                self,
                Self::Apply | Self::WhatsNew | Self::Filter | Self::Select | Self::Blame | Self::Jump
            )
    }

    /// Whether this action belongs to the terminal pane, which has a separate set of keys.
    pub(super) fn is_for_terminal(self) -> bool {
        self.entry().group == Self::LeaveTerminal.entry().group
    }
}

/// A key with its modifiers. Shift is folded into the character or into back-tab.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Key(KeyCode, KeyModifiers);

impl From<KeyEvent> for Key {
    fn from(event: KeyEvent) -> Self {
        let shifted = event.modifiers.contains(KeyModifiers::SHIFT);
        let unshifted = event.modifiers - KeyModifiers::SHIFT;
        match event.code {
            KeyCode::Char(c) if shifted => Self(KeyCode::Char(c.to_ascii_uppercase()), unshifted),
            // A terminal sends the same byte for Ctrl-5 and Ctrl-].
            KeyCode::Char('5') if event.modifiers == KeyModifiers::CONTROL => {
                Self(KeyCode::Char(']'), event.modifiers)
            }
            KeyCode::Tab | KeyCode::BackTab if shifted => Self(KeyCode::BackTab, unshifted),
            code => Self(code, event.modifiers),
        }
    }
}

impl Key {
    /// Parses a key's name, in any letter case. A single character stands for itself, and keeps its case.
    pub(super) fn parse(text: &str) -> Option<KeyEvent> {
        if let [c] = text.chars().collect::<Vec<_>>()[..] {
            return Some(KeyCode::Char(c).into());
        }
        let spelled = text
            .trim()
            .to_lowercase()
            .replace('+', "-")
            .replace("control-", "ctrl-")
            .replace("escape", "esc")
            .replace("return", "enter");
        let combination = crokey::parse(&spelled.replace("page-", "page").replace(['_', ' '], "")).ok()?;
        match combination.codes {
            crokey::OneToThree::One(code) => Some(KeyEvent::new(code, combination.modifiers)),
            _ => None,
        }
    }
}

impl std::fmt::Display for Key {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        for (modifier, name) in
            [(KeyModifiers::CONTROL, "ctrl-"), (KeyModifiers::ALT, "alt-"), (KeyModifiers::SHIFT, "shift-")]
        {
            formatter.write_str(if self.1.contains(modifier) { name } else { "" })?;
        }
        match self.0 {
            KeyCode::Char(c) if c != ' ' => write!(formatter, "{c}"),
            code => formatter.write_str(&code.to_string().to_lowercase().replace(' ', "")),
        }
    }
}

#[derive(Clone)]
pub struct Keymap(Vec<(Key, Action)>);

impl Default for Keymap {
    fn default() -> Self {
        let keys = |entry: &'static Entry| {
            entry
                .defaults
                .iter()
                .map(|key| (Key::parse(key).expect("the table is tested").into(), entry.action))
        };
        Self(ACTIONS.iter().flat_map(keys).collect())
    }
}

impl Keymap {
    /// Builds the default keymap with the user's settings applied. Each setting replaces one action's keys.
    pub fn with_overrides(settings: &[Setting]) -> Result<Self, belay_themes::Error> {
        let mut keymap = Self::default();
        keymap.0.retain(|(_, action)| settings.iter().all(|setting| setting.name != action.entry().name));
        for setting in settings {
            let entry = ACTIONS.iter().find(|entry| entry.name == setting.name);
            let action = entry.ok_or_else(|| setting.unknown(ACTIONS.iter().map(|entry| entry.name)))?.action;
            for text in setting.texts()? {
                let hint = "write a character, or a name such as \"enter\", \"f2\" or \"ctrl-r\"";
                let key = Key::from(
                    Key::parse(text).ok_or_else(|| setting.error(format!("{text:?} is not a key"), hint))?,
                );
                let is_default =
                    |other: Action| settings.iter().all(|setting| setting.name != other.entry().name);
                keymap.0.retain(|&(bound, other)| {
                    bound != key
                        || other.is_for_terminal() != action.is_for_terminal()
                        || !(other.gives_way() && is_default(other))
                });
                match keymap.find(key, action.is_for_terminal()) {
                    Some(other) if other != action => {
                        let other = other.entry().name;
                        return Err(setting.error(
                            format!("{key} is also the key for {other}"),
                            format!("give {other} another key, or none with []"),
                        ));
                    }
                    _ => keymap.0.push((key, action)),
                }
            }
        }
        Ok(keymap)
    }

    /// Looks up a key outside the terminal pane. That pane's keys work here too, unless another action uses them.
    pub(super) fn action(&self, key: Key) -> Option<Action> {
        self.find(key, false).or_else(|| self.in_terminal(key))
    }

    pub(super) fn in_terminal(&self, key: Key) -> Option<Action> {
        self.find(key, true)
    }

    fn find(&self, key: Key, in_terminal: bool) -> Option<Action> {
        self.0
            .iter()
            .find(|(bound, action)| *bound == key && action.is_for_terminal() == in_terminal)
            .map(|(_, action)| *action)
    }

    pub(super) fn keys(&self, action: Action) -> Vec<String> {
        self.0.iter().filter(|(_, bound)| *bound == action).map(|(key, _)| key.to_string()).collect()
    }
}

#[cfg(test)]
mod tests {
    use belay_themes::Source;

    use super::*;

    #[test]
    fn no_default_key_is_taken_twice_and_each_reads_back() {
        let keymap = Keymap::default();
        for (key, action) in &keymap.0 {
            assert_eq!(keymap.action(Key::parse(&key.to_string()).unwrap().into()), Some(*action), "{key}");
        }
    }

    #[test]
    fn keys_can_be_swapped_and_spelled_in_any_case() {
        let source = Source::new(
            "keys",
            "Rewind = [\"c\", \"CTRL+R\", \"F3\"]\ncheckpoint = \"r\"\nredo = \"Shift-Y\"\nquit = []\nfork = \"b\"",
        );
        let keymap = Keymap::with_overrides(&source.settings().unwrap()).unwrap();
        assert!(keymap.keys(Action::Fork) == ["b"] && keymap.keys(Action::Blame).is_empty());
        assert_eq!(keymap.keys(Action::Rewind), ["c", "ctrl-r", "f3"]);
        assert_eq!(
            keymap.action(KeyEvent::new(KeyCode::Char('Y'), KeyModifiers::SHIFT).into()),
            Some(Action::Redo)
        );
        assert_eq!(keymap.action(KeyEvent::from(KeyCode::Char('q')).into()), None);
    }

    #[test]
    fn the_key_page_is_current() {
        let mut page = "# Keys\n\nThe last column is the name under `[keys]` in [config.toml](configuration.md). An action without a key \
                        is in the palette. Clicks select, and the wheel scrolls.\n"
            .to_owned();
        for group in ACTIONS.chunk_by(|a, b| a.group == b.group) {
            page += &format!("\n## {}\n\n| Keys | Action | Name |\n|---|---|---|\n", group[0].group);
            for entry in group {
                let keys: Vec<String> =
                    Keymap::default().keys(entry.action).iter().map(|key| format!("`{key}`")).collect();
                page += &format!("| {} | {} | `{}` |\n", keys.join(" "), entry.description, entry.name);
            }
        }
        expect_test::expect_file!["../../../docs/keys.md"].assert_eq(&page);
    }
}
