//! Loads themes, and converts a theme to a palette for a terminal.
use std::ops::Index;
use std::path::{Path, PathBuf};

use ratatui::style::{Color, Modifier, Style};

use crate::colour::Colour;
use crate::{Depth, Error, Rgb, Role, Source};

const BUILT_IN: [(&str, &str); 6] = [
    ("terminal", include_str!("../builtin/terminal.toml")),
    ("dark", include_str!("../builtin/dark.toml")),
    ("light", include_str!("../builtin/light.toml")),
    ("high-contrast", include_str!("../builtin/high-contrast.toml")),
    ("colour-blind", include_str!("../builtin/colour-blind.toml")),
    ("mono", include_str!("../builtin/mono.toml")),
];
const MODIFIERS: [(&str, Modifier); 5] = [
    ("bold", Modifier::BOLD),
    ("dim", Modifier::DIM),
    ("italic", Modifier::ITALIC),
    ("underline", Modifier::UNDERLINED),
    ("reverse", Modifier::REVERSED),
];
const STYLE_HINT: &str = "write a style such as \"bold red\", \"#d5dae6 on #14171f\" or \"on #2ea043/15%\"";

#[derive(Clone, Debug, PartialEq)]
pub struct Theme {
    name: String,
    styles: [Written; Role::ALL.len()],
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Written {
    foreground: Option<Colour>,
    background: Option<Colour>,
    modifiers: Modifier,
}

/// The properties of a terminal that decide how a theme's colours are shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terminal {
    pub depth: Depth,
    /// The terminal's background colour. `None` until the terminal has reported it.
    pub background: Option<Rgb>,
}

/// A style for each role, in colours that the terminal has.
#[derive(Clone, Debug)]
pub struct Palette([Style; Role::ALL.len()]);

impl Index<Role> for Palette {
    type Output = Style;

    fn index(&self, role: Role) -> &Style {
        &self.0[role as usize]
    }
}

impl Theme {
    /// Finds a built-in theme by name, ignoring letter case.
    pub fn built_in(name: &str) -> Option<Self> {
        let wanted = plain_name(name);
        let (name, text) = BUILT_IN.into_iter().find(|(name, _)| plain_name(name) == wanted)?;
        let blank = Self { name: name.to_owned(), styles: Default::default() };
        Some(blank.overridden(&Source::new(name, text)).expect("the built-in themes are tested"))
    }

    /// Loads the built-in themes, then the themes in `directory`. A file there replaces the built-in theme of that
    /// name.
    pub fn all(directory: &Path) -> Result<Vec<Self>, Error> {
        let mut themes: Vec<Self> = BUILT_IN.iter().filter_map(|(name, _)| Self::built_in(name)).collect();
        let mut paths: Vec<PathBuf> =
            std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        paths.sort();
        for path in
            paths.iter().filter(|path| path.extension().is_some_and(|end| end.eq_ignore_ascii_case("toml")))
        {
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            // Editors and other systems leave hidden files beside those they save.
            if !name.starts_with('.') {
                let theme = Self::parse(&name, &Source::read(path)?)?;
                match themes.iter_mut().find(|other| other.is_named(&name)) {
                    Some(other) => *other = theme,
                    None => themes.push(theme),
                }
            }
        }
        Ok(themes)
    }

    /// Parses a theme. A style that is not set comes from the theme named by `extends`, or else from `terminal`.
    pub fn parse(name: &str, source: &Source) -> Result<Self, Error> {
        let mut base = Self::default();
        if let Some(extends) = source.settings()?.iter().find(|setting| setting.name == "extends") {
            let (wanted, names) = (extends.text()?, BUILT_IN.map(|(name, _)| name).join(", "));
            base = Self::built_in(wanted).ok_or_else(|| {
                extends.error(format!("there is no built-in theme {wanted:?}"), format!("use one of {names}"))
            })?;
        }
        Self { name: name.to_owned(), ..base }.overridden(source)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_named(&self, name: &str) -> bool {
        plain_name(&self.name) == plain_name(name)
    }

    pub fn palette(&self, terminal: Terminal) -> Palette {
        let background = match self.styles[Role::Text as usize].background {
            Some(Colour::Plain(Color::Rgb(red, green, blue))) => Some([red, green, blue]),
            Some(_) => None,
            None => terminal.background,
        };
        let mut palette = Palette(Role::ALL.map(|(role, _)| {
            let written = self.styles[role as usize];
            let fit = |colour: Option<Colour>| colour?.fit(terminal.depth, background);
            let style = Style { fg: fit(written.foreground), bg: fit(written.background), ..Style::new() }
                .add_modifier(written.modifiers);
            // If the background tint cannot be shown, use reverse or bold so that the highlight stays visible.
            match role {
                _ if written.background.is_none() || style.bg.is_some() => style,
                Role::Selection | Role::AddedWord | Role::RemovedWord | Role::Match | Role::Badge => {
                    style.add_modifier(Modifier::REVERSED)
                }
                Role::SelectionInactive => style.add_modifier(Modifier::BOLD),
                _ => style,
            }
        }));
        // With only 256 colours, a word's tint often equals its line's tint, so mark the word another way.
        for (word, line) in [(Role::AddedWord, Role::AddedLine), (Role::RemovedWord, Role::RemovedLine)] {
            if palette[word] == palette[line] {
                palette.0[word as usize] = palette[word].add_modifier(Modifier::BOLD | Modifier::UNDERLINED);
            }
        }
        palette
    }

    fn overridden(mut self, source: &Source) -> Result<Self, Error> {
        for section in source.settings()? {
            match section.name.as_str() {
                "extends" => {}
                "styles" => {
                    for setting in section.table()? {
                        let role = Role::ALL.iter().find(|(_, name)| *name == setting.name);
                        let (role, _) =
                            role.ok_or_else(|| setting.unknown(Role::ALL.map(|(_, name)| name)))?;
                        self.styles[*role as usize] = Written::parse(setting.text()?)
                            .map_err(|problem| setting.error(problem, STYLE_HINT))?;
                    }
                }
                _ => return Err(section.unknown(["extends", "[styles]"])),
            }
        }
        Ok(self)
    }
}

impl Default for Theme {
    fn default() -> Self {
        Self::built_in(BUILT_IN[0].0).expect("it is in the list")
    }
}

fn plain_name(name: &str) -> String {
    name.to_lowercase().replace(['-', '_', ' '], "").replace("color", "colour")
}

impl Written {
    fn parse(text: &str) -> Result<Self, String> {
        // "light blue" is one colour.
        let text = ["light", "bright", "dark"]
            .iter()
            .fold(text.to_lowercase(), |text, shade| text.replace(&format!("{shade} "), shade));
        let (mut style, mut words) = (Self::default(), text.split_whitespace());
        while let Some(word) = words.next() {
            if let Some((_, modifier)) = MODIFIERS.iter().find(|(name, _)| *name == word) {
                style.modifiers |= *modifier;
                continue;
            }
            let (slot, word) = match word {
                "on" => (&mut style.background, words.next().ok_or("a colour must follow \"on\"")?),
                _ => (&mut style.foreground, word),
            };
            if word != "default"
                && slot
                    .replace(Colour::parse(word).ok_or_else(|| format!("{word:?} is not a colour"))?)
                    .is_some()
            {
                return Err(format!("{word:?} is one colour too many"));
            }
        }
        Ok(style)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn luminance(colour: Color) -> f64 {
        let Color::Rgb(red, green, blue) = colour else { panic!("{colour:?} is not exact") };
        let linear = |channel: u8| ((f64::from(channel) / 255.0 + 0.055) / 1.055).powf(2.4);
        0.2126 * linear(red) + 0.7152 * linear(green) + 0.0722 * linear(blue)
    }

    #[test]
    fn built_in_themes_set_every_role() {
        for (index, (role, name)) in Role::ALL.into_iter().enumerate() {
            assert_eq!(role as usize, index);
            assert!(BUILT_IN.iter().all(|(_, text)| text.contains(&format!("\n{name} = "))), "{name}");
        }
    }

    #[test]
    fn text_is_legible_on_every_background_of_its_theme() {
        for name in ["dark", "light", "high-contrast", "colour-blind"] {
            let palette = Theme::built_in(name)
                .unwrap()
                .palette(Terminal { depth: Depth::TrueColour, background: None });
            let grounds = [
                Role::Text,
                Role::Selection,
                Role::SelectionInactive,
                Role::AddedLine,
                Role::RemovedLine,
                Role::MovedLine,
            ];
            for (ink, _) in
                Role::ALL.into_iter().filter(|&(role, _)| role != Role::Border && palette[role].bg.is_none())
            {
                for ground in grounds {
                    let [a, b] =
                        [palette[ink].fg, palette[ground].bg].map(|colour| luminance(colour.unwrap()) + 0.05);
                    let least = if ground == Role::Text { 4.5 } else { 3.0 };
                    assert!(a.max(b) / a.min(b) >= least, "{name}: {ink:?} on {ground:?}");
                }
            }
        }
    }

    #[test]
    fn selection_and_changed_words_show_on_every_terminal() {
        for theme in Theme::all(Path::new("")).unwrap() {
            for depth in [Depth::Ansi16, Depth::Ansi256, Depth::TrueColour] {
                for background in [None, Some([0; 3]), Some([255; 3])] {
                    let palette = theme.palette(Terminal { depth, background });
                    let context = format!("{} {depth:?} {background:?}", theme.name);
                    for (role, ground) in [
                        (Role::Selection, Role::Text),
                        (Role::AddedWord, Role::AddedLine),
                        (Role::RemovedWord, Role::RemovedLine),
                    ] {
                        assert_ne!(
                            palette[ground].patch(palette[role]),
                            palette[ground],
                            "{role:?} {context}"
                        );
                    }
                    for colour in palette.0.iter().flat_map(|style| [style.fg, style.bg]).flatten() {
                        assert!(!matches!(
                            (colour, depth),
                            (Color::Rgb(..), Depth::Ansi16 | Depth::Ansi256)
                                | (Color::Indexed(_), Depth::Ansi16)
                        ));
                    }
                    assert_ne!(
                        palette[Role::Text].fg.unwrap_or(Color::Red),
                        palette[Role::Text].bg.unwrap_or(Color::Blue),
                        "{context}"
                    );
                }
            }
        }
    }

    #[test]
    fn a_theme_reads_the_same_however_it_was_saved() {
        let directory = tempfile::tempdir().unwrap();
        let load = |bytes: &[u8]| {
            std::fs::write(directory.path().join("mine.toml"), bytes).unwrap();
            Theme::all(directory.path()).unwrap().pop().unwrap()
        };
        let plain = "extends = \"dark\"\n[styles]\nadded_word = \"bold lightblue on #aabbcc\"\n";
        let expected = load(plain.as_bytes());
        assert_ne!(expected.styles, Theme::built_in("dark").unwrap().styles);
        assert_eq!(
            load(
                "\u{feff}Extends = \"Dark\"\r\n[Styles]\r\nAdded-Word = \"BOLD Light Blue ON #ABC\""
                    .as_bytes()
            ),
            expected
        );
        assert_eq!(
            load(&format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()),
            expected
        );
    }

    #[test]
    fn a_mistake_is_named_with_its_file_and_line() {
        for (text, expected) in [
            ("[styles]\r\n\r\nadded = \"grean\"", "mine.toml:3: \"grean\" is not a colour"),
            ("[styles]\nadedd = \"green\"", "mine.toml:2: there is no setting \"adedd\" here"),
            ("[styles]\ndim = \"red\"\nDim = \"red\"", "mine.toml:3: dim is set twice"),
            ("\nextends = \"drak\"", "mine.toml:2: there is no built-in theme \"drak\""),
            ("[styles]\ndim = red", "mine.toml:2: "),
        ] {
            let error = Theme::parse("mine", &Source::new("mine.toml", text)).unwrap_err();
            assert!(error.message.starts_with(expected), "{error}");
        }
    }
}
