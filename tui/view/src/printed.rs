//! What a program printed, as rows of one width. Colours are kept, and every other escape code is made visible.

use std::num::NonZeroU16;
use std::ops::Range;

use belay_review::signs::is_error_line;
use belay_themes::{Palette, Role};
use ratatui::style::{Color, Modifier, Style};
use unicode_segmentation::UnicodeSegmentation;

use super::text::{is_plain, visible, width};
use super::{Needle, Row};

const TAB: usize = 8;
/// Only this much of a line is searched for signs of an error.
const JUDGED_BYTES: usize = 1000;

#[derive(Default)]
pub struct Printed {
    /// All the rows, each followed by a line feed unless the next row continues it.
    text: String,
    /// The offset in `text` at which each row starts.
    starts: Vec<u32>,
    /// The style from each offset to the next one.
    styles: Vec<(u32, Style)>,
    /// The rows on which a line starts that reports an error.
    pub errors: Vec<usize>,
}

impl Printed {
    pub fn new(printed: &str, columns: usize) -> Self {
        let (mut own, mut pen) = (Self::default(), vt100::Parser::new(NonZeroU16::MIN, NonZeroU16::MIN, 0));
        // A program returns the carriage to draw over a line. Each version of that line gets a row of its own.
        for mut rest in printed.lines().flat_map(|line| line.trim_matches('\r').split('\r')) {
            let (first_row, start, mut column) = (own.starts.len(), own.text.len(), 0);
            own.starts.push(start as u32);
            while !rest.is_empty() {
                let (text, code, after) = split_at_colour(rest);
                for (index, cell) in text.split('\t').enumerate() {
                    own.push(
                        &" ".repeat(if index == 0 { 0 } else { TAB - column % TAB }),
                        &mut column,
                        columns,
                    );
                    own.push(&visible(cell), &mut column, columns);
                }
                if code.ends_with('m') {
                    pen.process(code.as_bytes());
                    own.styles.push((own.text.len() as u32, style_of(pen.screen())));
                }
                rest = after;
            }
            let line = &own.text[start..];
            own.errors.extend(
                (line.len() > 3 && is_error_line(&line[..line.floor_char_boundary(JUDGED_BYTES)]))
                    .then_some(first_row),
            );
            own.text.push('\n');
        }
        own
    }

    /// Adds text that is safe to show, and starts a new row whenever `column` would pass `columns`.
    fn push(&mut self, text: &str, column: &mut usize, columns: usize) {
        if is_plain(text) && *column + text.len() <= columns {
            *column += text.len();
            return self.text.push_str(text);
        }
        for cell in text.graphemes(true) {
            if *column > 0 && *column + width(cell) > columns {
                self.starts.push(self.text.len() as u32);
                *column = 0;
            }
            *column += width(cell);
            self.text.push_str(cell);
        }
    }

    /// All the lines, without their colours.
    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn len(&self) -> usize {
        self.starts.len()
    }

    pub fn is_empty(&self) -> bool {
        self.starts.is_empty()
    }

    fn bytes_of(&self, row: usize) -> Range<usize> {
        let (start, end) = (
            self.starts[row] as usize,
            self.starts.get(row + 1).map_or(self.text.len(), |&end| end as usize),
        );
        start..start + self.text[start..end].trim_end_matches('\n').len()
    }

    pub fn row(&self, index: usize, palette: &Palette) -> Row {
        let Range { mut start, end } = self.bytes_of(index);
        let next = self.styles.partition_point(|&(at, _)| at as usize <= start);
        let (mut row, mut style) = (Row::new(), self.styles[..next].last().map_or(Style::new(), |own| own.1));
        for &(at, later) in self.styles[next..].iter().take_while(|&&(at, _)| (at as usize) < end) {
            row.push(&self.text[start..at as usize], themed(style, palette));
            (start, style) = (at as usize, later);
        }
        row.and(&self.text[start..end], themed(style, palette))
    }

    /// The rows on which a match starts, in order.
    pub fn matches(&self, needle: &Needle) -> Vec<usize> {
        let row =
            |found: Range<usize>| self.starts.partition_point(|&start| start as usize <= found.start) - 1;
        needle.find(&self.text).into_iter().map(row).collect()
    }
}

/// Splits `line` around its first code that sets a colour. Programs such as grep follow each of those with a code that
/// clears the rest of the line, which counts as one too.
fn split_at_colour(line: &str) -> (&str, &str, &str) {
    let code_at = |(start, _): (usize, &str)| {
        let rest = line[start + 2..].trim_start_matches(|c: char| c.is_ascii_digit() || ";:".contains(c));
        let end = line.len() - rest.len() + 1;
        (rest.starts_with('m') || line[start..].starts_with("\x1b[K"))
            .then(|| (&line[..start], &line[start..end], &line[end..]))
    };
    line.match_indices("\x1b[").find_map(code_at).unwrap_or((line, "", ""))
}

/// Gives red, green and yellow text the theme's own shades, which suit its background. A theme without colours gets none.
fn themed(style: Style, palette: &Palette) -> Style {
    let fg = match style.fg {
        _ if palette[Role::Removed].fg.is_none() => return Style { fg: None, bg: None, ..style },
        Some(Color::Indexed(1 | 9)) => palette[Role::Removed].fg,
        Some(Color::Indexed(2 | 10)) => palette[Role::Added].fg,
        Some(Color::Indexed(3 | 11)) => palette[Role::Changed].fg,
        other => other,
    };
    Style { fg, ..style }
}

pub fn colour(colour: vt100::Color) -> Option<Color> {
    match colour {
        vt100::Color::Default => None,
        vt100::Color::Idx(index) => Some(Color::Indexed(index)),
        vt100::Color::Rgb(red, green, blue) => Some(Color::Rgb(red, green, blue)),
    }
}

fn style_of(pen: &vt100::Screen) -> Style {
    let modifiers = [
        (pen.bold(), Modifier::BOLD),
        (pen.dim(), Modifier::DIM),
        (pen.italic(), Modifier::ITALIC),
        (pen.underline(), Modifier::UNDERLINED),
        (pen.inverse(), Modifier::REVERSED),
    ];
    let add_modifier =
        modifiers.into_iter().filter(|(is_set, _)| *is_set).map(|(_, modifier)| modifier).collect();
    Style { fg: colour(pen.fgcolor()), bg: colour(pen.bgcolor()), add_modifier, ..Style::new() }
}

#[test]
fn colours_carry_over_rows_and_other_codes_show_as_text() {
    let printed = Printed::new(
        "ok\r\n\x1b[1;31m\x1b[Kerror: 日本語 wide\x1b[22m\nred\x1b[m\ta\x1b[2J\x1b]0;t\x07\n10%\r99%",
        12,
    );
    let palette = belay_themes::Theme::default()
        .palette(belay_themes::Terminal { depth: belay_themes::Depth::TrueColour, background: None });
    let rows = Vec::from_iter((0..printed.len()).map(|row| printed.row(row, &palette).to_string()));
    assert_eq!(rows, ["ok", "error: 日本", "語 wide", "red     a␛[2", "J␛]0;t␇", "10%", "99%"]);
    let red = Style::new().fg(Color::Red);
    assert_eq!(
        [2, 3, 4].map(|row| printed.row(row, &palette).spans()[0].style),
        [red.bold(), red, Style::new()]
    );
    assert_eq!((&printed.errors[..], printed.matches(&Needle::new("本語").unwrap())), (&[1][..], vec![1]));
}
