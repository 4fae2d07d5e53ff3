//! Reads the user's settings from `config.toml`.

use std::path::PathBuf;

use belay_base::error::{Error, ErrorKind, Result};
use belay_dashboard::Keymap;
use belay_engine::diff_drivers::{Driver, Drivers};
use belay_environment as environment;
use belay_store::Limits;
use belay_themes::{Setting, Source, Theme};

pub(crate) struct Config {
    /// The file that was read, if there was one.
    pub(crate) path: Option<PathBuf>,
    pub(crate) limits: Limits,
    pub(crate) keymap: Keymap,
    pub(crate) mouse: bool,
    pub(crate) drivers: Drivers,
    /// The name of the configured theme, and the error to report if there is no such theme.
    theme: Option<(String, belay_themes::Error)>,
}

fn wrong(error: belay_themes::Error) -> Error {
    Error::new(ErrorKind::Config, error.message).with_hint(error.hint)
}

impl Default for Config {
    fn default() -> Self {
        Self {
            path: None,
            limits: Limits::default(),
            keymap: Keymap::default(),
            mouse: true,
            drivers: Drivers::default(),
            theme: None,
        }
    }
}

impl Config {
    pub(crate) fn load() -> Result<Self> {
        match environment::config_file() {
            Some((path, is_named)) if is_named || path.exists() => {
                let config = Source::read(&path).and_then(|source| Self::parse(&source)).map_err(wrong)?;
                Ok(Self { path: Some(path), ..config })
            }
            _ => Ok(Self::default()),
        }
    }

    fn parse(source: &Source) -> Result<Self, belay_themes::Error> {
        let mut config = Self::default();
        for setting in source.settings()? {
            match setting.name.as_str() {
                "theme" => {
                    let name = setting.text()?;
                    config.theme =
                        Some((name.to_owned(), setting.error(format!("there is no theme {name:?}"), "")));
                }
                "mouse" => config.mouse = setting.flag()?,
                "keys" => config.keymap = Keymap::with_overrides(&setting.table()?)?,
                "diff" => {
                    setting.table()?.iter().try_for_each(|driver| set_driver(&mut config.drivers, driver))?
                }
                "store" => {
                    for limit in setting.table()? {
                        let slot = match limit.name.as_str() {
                            "max_size" => &mut config.limits.max_bytes,
                            "min_free" => &mut config.limits.min_free_bytes,
                            "max_paths" => {
                                config.limits.max_paths = limit.text()?.parse().map_err(|_| {
                                    limit.error(
                                        "max_paths must be a whole number",
                                        "write one such as 5000000",
                                    )
                                })?;
                                continue;
                            }
                            _ => return Err(limit.unknown(["max_size", "min_free", "max_paths"])),
                        };
                        *slot = parse_size(limit.text()?).map_err(|problem| {
                            limit.error(problem, "write a size such as \"500M\" or \"20G\"")
                        })?;
                    }
                }
                _ => return Err(setting.unknown(["theme", "mouse", "[store]", "[keys]", "[diff.NAME]"])),
            }
        }
        Ok(config)
    }

    /// Returns every theme, with the starting theme first. Under `NO_COLOR` that is `mono`, unless
    /// a theme is configured.
    pub(crate) fn themes(&self) -> Result<Vec<Theme>> {
        let directory = environment::config_file().and_then(|(file, _)| Some(file.parent()?.join("themes")));
        let mut themes = Theme::all(&directory.unwrap_or_default()).map_err(wrong)?;
        let position = |name: &str| themes.iter().position(|theme| theme.is_named(name));
        let first = match &self.theme {
            Some((name, missing)) => position(name).ok_or_else(|| {
                let names: Vec<&str> = themes.iter().map(Theme::name).collect();
                wrong(missing.clone()).with_hint(format!("use one of {}", names.join(", ")))
            })?,
            None => position("mono").filter(|_| environment::wants_no_colour()).unwrap_or(0),
        };
        themes.rotate_left(first);
        Ok(themes)
    }
}

/// Adds the diff driver that `section` describes. An empty command turns the driver of that name off.
fn set_driver(drivers: &mut Drivers, section: &Setting) -> Result<(), belay_themes::Error> {
    let (settings, mut paths, mut contains, mut command) = (section.table()?, Vec::new(), None, None);
    for setting in &settings {
        match setting.name.as_str() {
            "paths" => paths = setting.texts()?,
            "contains" => contains = Some(setting.text()?),
            "command" => command = Some(setting.text()?.trim()),
            _ => return Err(setting.unknown(["paths", "contains", "command"])),
        }
    }
    let wrong = |problem: &str| {
        section.error(
            format!("the diff driver {}: {problem}", section.name),
            "write paths = [\"*.gz\"] and command = \"zcat\"",
        )
    };
    match command.ok_or_else(|| wrong("it has no command"))? {
        "" => drivers.remove(&section.name),
        _ if paths.is_empty() && contains.is_none() => return Err(wrong("it has no paths")),
        command => drivers.add(
            Driver::new(&section.name, &paths, contains, command)
                .map_err(|error| wrong(&error.to_string()))?,
        ),
    }
    Ok(())
}

/// Parses a size such as `20G` into bytes. Units are powers of 1024, however they are spelled.
pub(crate) fn parse_size(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_lowercase();
    let (number, unit) =
        lower.split_at(lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len()));
    let unit = unit.trim();
    let unit = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(unit);
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == unit);
    let size =
        number.parse::<f64>().ok().zip(power).map(|(number, power)| number * 1024_f64.powi(power as i32));
    size.map(|bytes| bytes as u64).ok_or_else(|| format!("{text:?} is not a size"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Config, String> {
        Config::parse(&Source::new("config.toml", text)).map_err(|error| error.message)
    }

    #[test]
    fn the_sample_in_the_manual_parses() {
        let manual = include_str!("../../docs/configuration.md");
        let sample =
            |index: usize| manual.split("```toml\n").nth(index).unwrap().split("```").next().unwrap();
        assert_eq!(parse(sample(1)).unwrap().limits, Limits::default());
        assert_ne!(
            Theme::parse("dark", &Source::new("theme", sample(2))).unwrap(),
            Theme::built_in("dark").unwrap()
        );
    }

    #[test]
    fn sizes_are_read_in_any_spelling() {
        for text in ["2G", "2g", "2 GiB", "2GB", "2048M", "2147483648", "2.0 gb"] {
            assert_eq!(parse_size(text), Ok(2 << 30), "{text}");
        }
        for text in ["", "G", "-1G", "2X", "1,5G", "1.2.3M"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn mistakes_name_their_line() {
        for (text, expected) in [
            (
                "\u{feff}mouse = true\r\nthem = \"dark\"\r\n",
                "config.toml:2: there is no setting \"them\" here",
            ),
            ("[store]\n\nmax_size = \"lots\"", "config.toml:3: \"lots\" is not a size"),
            ("[keys]\nrewnd = \"b\"", "config.toml:2: there is no setting \"rewnd\" here"),
            ("[keys]\nrewind = \"crtl-b\"", "config.toml:2: \"crtl-b\" is not a key"),
            ("[keys]\n\nrewind = \"q\"", "config.toml:3: q is also the key for quit"),
        ] {
            assert_eq!(parse(text).err().as_deref(), Some(expected));
        }
    }
}
