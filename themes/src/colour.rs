//! Parses the colours in a theme, and converts them to colours that a terminal can show.

use ratatui::style::Color;

pub type Rgb = [u8; 3];

/// How many colours a terminal has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    Ansi16,
    Ansi256,
    TrueColour,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Colour {
    Plain(Color),
    /// A colour mixed into the background, with the colour's share in percent.
    Tint(Rgb, u8),
}

const CUBE_LEVELS: [u8; 6] = [0, 95, 135, 175, 215, 255];

impl Colour {
    pub(crate) fn parse(word: &str) -> Option<Self> {
        match word.split_once('/') {
            Some((colour, share)) => {
                let share = share.trim_end_matches('%').parse().ok().filter(|&share| share <= 100)?;
                Some(Self::Tint(parse_hex(colour)?, share))
            }
            None if word.starts_with('#') => {
                parse_hex(word).map(|[red, green, blue]| Self::Plain(Color::Rgb(red, green, blue)))
            }
            None => word.parse().ok().map(Self::Plain),
        }
    }

    /// Converts to the nearest colour at `depth`. `None` for a tint if the background is unknown or there are only 16
    /// colours.
    pub(crate) fn fit(self, depth: Depth, background: Option<Rgb>) -> Option<Color> {
        let rgb = match self {
            Self::Plain(Color::Rgb(red, green, blue)) => [red, green, blue],
            Self::Plain(Color::Indexed(index @ 16..)) if depth == Depth::Ansi16 => from_index(index),
            Self::Plain(colour) => return Some(colour),
            Self::Tint(colour, share) => {
                let (base, share) = (background.filter(|_| depth != Depth::Ansi16)?, u32::from(share));
                std::array::from_fn(|i| {
                    ((u32::from(colour[i]) * share + u32::from(base[i]) * (100 - share)) / 100) as u8
                })
            }
        };
        Some(match depth {
            Depth::TrueColour => Color::Rgb(rgb[0], rgb[1], rgb[2]),
            Depth::Ansi256 => Color::Indexed(nearest_index(rgb, self)),
            Depth::Ansi16 => nearest_ansi(rgb),
        })
    }
}

fn parse_hex(word: &str) -> Option<Rgb> {
    let digits: Vec<u8> = word
        .strip_prefix('#')?
        .chars()
        .map(|c| c.to_digit(16).map(|digit| digit as u8))
        .collect::<Option<_>>()?;
    match digits[..] {
        [red, green, blue] => Some([red, green, blue].map(|digit| digit * 17)),
        [_, _, _, _, _, _] => Some(std::array::from_fn(|i| digits[2 * i] * 16 + digits[2 * i + 1])),
        _ => None,
    }
}

fn from_index(index: u8) -> Rgb {
    match index {
        232.. => [8 + 10 * (index - 232); 3],
        _ => [36, 6, 1].map(|step| CUBE_LEVELS[usize::from((index - 16) / step % 6)]),
    }
}

fn chroma(rgb: Rgb) -> u8 {
    rgb[0].max(rgb[1]).max(rgb[2]) - rgb[0].min(rgb[1]).min(rgb[2])
}

/// Which channel is the strongest.
fn dominant(rgb: Rgb) -> Option<usize> {
    (0..3).find(|&i| (0..3).all(|other| other == i || rgb[other] < rgb[i]))
}

/// Finds the nearest colour in the 256-colour palette. A tint is matched only with colours of its own hue, because a
/// faint tint would otherwise turn grey and lose its meaning.
fn nearest_index(rgb: Rgb, written: Colour) -> u8 {
    let hue = match written {
        Colour::Tint(pure, _) if chroma(pure) > 60 => dominant(pure),
        _ => None,
    };
    let distance = |index: &u8| {
        from_index(*index).into_iter().zip(rgb).map(|(a, b)| u32::from(a.abs_diff(b)).pow(2)).sum::<u32>()
    };
    (16..=255)
        .filter(|&index| hue.is_none() || dominant(from_index(index)) == hue)
        .min_by_key(distance)
        .unwrap_or(16)
}

/// Picks one of the 16 ANSI colours. The choice is by hue, because each terminal shows these colours differently.
fn nearest_ansi(rgb: Rgb) -> Color {
    let top = rgb[0].max(rgb[1]).max(rgb[2]);
    if chroma(rgb) < 48 {
        return match top {
            0..64 => Color::Black,
            64..176 => Color::DarkGray,
            176..240 => Color::Gray,
            _ => Color::White,
        };
    }
    let (normal, bright) = match rgb.map(|channel| channel > top - chroma(rgb) / 5 * 3) {
        [true, false, false] => (Color::Red, Color::LightRed),
        [true, true, _] => (Color::Yellow, Color::LightYellow),
        [false, true, false] => (Color::Green, Color::LightGreen),
        [false, true, true] => (Color::Cyan, Color::LightCyan),
        [true, false, true] => (Color::Magenta, Color::LightMagenta),
        _ => (Color::Blue, Color::LightBlue),
    };
    if top > 204 { bright } else { normal }
}
