//! Reads a TOML settings file leniently, and reports mistakes with their file and line.

use std::fmt::Display;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

const SAVE_AS: &str = "save the file as UTF-8";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Error {
    pub message: String,
    pub hint: String,
}

pub struct Source {
    name: String,
    text: String,
}

/// One key and its value. Keys are compared in lower case, with `-` as `_`.
pub struct Setting<'a> {
    pub name: String,
    source: &'a Source,
    offset: usize,
    value: DeValue<'a>,
}

fn has_invalid_bytes(value: &DeValue) -> bool {
    match value {
        DeValue::String(text) => text.contains(char::REPLACEMENT_CHARACTER),
        DeValue::Array(items) => items.iter().any(|item| has_invalid_bytes(item.get_ref())),
        _ => false,
    }
}

impl Source {
    pub fn new(name: impl Display, text: &str) -> Self {
        Self {
            name: name.to_string(),
            text: text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"),
        }
    }

    /// Reads a file in UTF-8, or in the encoding that its byte order mark names, with any line endings. Comments may
    /// contain invalid bytes.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let bytes = std::fs::read(path).map_err(|error| Error {
            message: format!("cannot read {}: {error}", path.display()),
            hint: "check the path and its permissions".to_owned(),
        })?;
        let source = Self::new(path.display(), &encoding_rs::UTF_8.decode(&bytes).0);
        source
            .text
            .find('\0')
            .map_or(Ok(()), |at| Err(source.error(at, "this line has a NUL byte", SAVE_AS)))?;
        Ok(source)
    }

    /// Returns the top-level settings, in file order.
    pub fn settings(&self) -> Result<Vec<Setting<'_>>, Error> {
        let table = DeTable::parse(&self.text).map_err(|error| {
            self.error(
                error.span().map_or(0, |span| span.start),
                error.message(),
                "this is TOML: write name = \"value\", in straight quotes",
            )
        })?;
        self.entries(table.into_inner())
    }

    fn entries<'a>(&'a self, table: DeTable<'a>) -> Result<Vec<Setting<'a>>, Error> {
        if let Some(value) = table.values().find(|value| has_invalid_bytes(value.get_ref())) {
            return Err(self.error(value.span().start, "this value is not UTF-8", SAVE_AS));
        }
        let setting = |(key, value): (Spanned<std::borrow::Cow<str>>, Spanned<DeValue<'a>>)| Setting {
            name: key.get_ref().trim().to_lowercase().replace('-', "_"),
            source: self,
            offset: key.span().start,
            value: value.into_inner(),
        };
        let mut settings: Vec<Setting> = table.into_iter().map(setting).collect();
        settings.sort_by_key(|setting| setting.offset);
        match settings
            .iter()
            .enumerate()
            .find(|(index, later)| settings[..*index].iter().any(|earlier| earlier.name == later.name))
        {
            Some((_, repeated)) => {
                Err(repeated.error(format!("{} is set twice", repeated.name), "keep one of the two"))
            }
            None => Ok(settings),
        }
    }

    fn error(&self, offset: usize, message: impl Display, hint: impl Display) -> Error {
        let line = 1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        Error { message: format!("{}:{line}: {message}", self.name), hint: hint.to_string() }
    }
}

impl<'a> Setting<'a> {
    pub fn error(&self, message: impl Display, hint: impl Display) -> Error {
        self.source.error(self.offset, message, hint)
    }

    pub fn unknown(&self, known: impl IntoIterator<Item = &'a str>) -> Error {
        let known: Vec<&str> = known.into_iter().collect();
        self.error(
            format!("there is no setting {:?} here", self.name),
            format!("use one of {}", known.join(", ")),
        )
    }

    /// A string, or a whole number as it was written.
    pub fn text(&self) -> Result<&str, Error> {
        text_of(&self.value)
            .ok_or_else(|| self.error(format!("{} must be text", self.name), "put the value in quotes"))
    }

    /// Returns the value as a list of strings. A single value counts as a list of one.
    pub fn texts(&self) -> Result<Vec<&str>, Error> {
        match &self.value {
            DeValue::Array(items) => {
                items.iter().map(|item| text_of(item.get_ref()).map_or_else(|| self.text(), Ok)).collect()
            }
            _ => Ok(vec![self.text()?]),
        }
    }

    pub fn flag(&self) -> Result<bool, Error> {
        self.value.as_bool().ok_or_else(|| {
            self.error(format!("{} must be true or false", self.name), "write it without quotes")
        })
    }

    pub fn table(&self) -> Result<Vec<Self>, Error> {
        match &self.value {
            DeValue::Table(table) => self.source.entries(table.clone()),
            _ => Err(self.error(
                format!("{} must be a section", self.name),
                format!("write [{}] on a line, and its settings below", self.name),
            )),
        }
    }
}

fn text_of<'a>(value: &'a DeValue) -> Option<&'a str> {
    match value {
        DeValue::String(text) => Some(text),
        DeValue::Integer(number) if number.radix() == 10 => Some(number.as_str()),
        _ => None,
    }
}
