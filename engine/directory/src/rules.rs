//! The rules that leave paths out of a folder's checkpoints: exclude patterns, `.belayignore` files and cache tags.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::BorrowedFd;

use belay_base::error::{Error, ErrorKind, Result, reason};
use belay_base::path::TreePath;
use belay_base::text::{Encoding, Text, with_line_feeds};
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use rustix::fs::{AtFlags, Mode, OFlags, openat, statat};

pub(crate) const IGNORE_FILE: &str = ".belayignore";
pub(crate) const CACHE_TAG: &str = "CACHEDIR.TAG";
const CACHE_SIGNATURE: &[u8] = b"Signature: 8a477f597d28d172789f06886806bc55";
const PYTHON_MARKERS: [&str; 2] = ["pyvenv.cfg", "conda-meta"];
const MAX_IGNORE_BYTES: u64 = 1 << 20;

/// Patterns in the syntax of `.gitignore`.
pub struct Patterns(Gitignore);

impl Patterns {
    pub fn new(patterns: &[String]) -> Result<Self> {
        let (patterns, problems) = Self::lenient(&TreePath::default(), patterns.iter().map(String::as_str));
        match problems.into_iter().next() {
            Some((_, problem)) => {
                Err(Error::usage(problem).with_hint("patterns follow the rules of .gitignore"))
            }
            None => Ok(patterns),
        }
    }

    /// Reads the `.belayignore` of the directory at `path`. Also returns a warning for each line
    /// that is not a valid pattern.
    ///
    /// A file that cannot be decoded is an error, because a scan would save what the file is meant to exclude. An undo
    /// must still be able to repair the file, so with `must_succeed` its readable lines are used instead.
    pub fn read(directory: BorrowedFd, path: &TreePath, must_succeed: bool) -> Result<(Self, Vec<String>)> {
        let file = path.join(IGNORE_FILE);
        let refuse = |why: String| {
            Error::new(ErrorKind::Config, format!("cannot tell what {file} excludes: {why}"))
                .with_hint("make it a UTF-8 file with one pattern on each line, or delete it")
        };
        let bytes = match read_start(directory, IGNORE_FILE, MAX_IGNORE_BYTES + 1) {
            Ok(bytes) => bytes,
            Err(_) if statat(directory, IGNORE_FILE, AtFlags::SYMLINK_NOFOLLOW).is_err() => Vec::new(),
            Err(error) => return Err(refuse(reason(&error))),
        };
        let legible = || with_line_feeds(&String::from_utf8_lossy(&bytes).replace(['\0', '\u{fffd}'], ""));
        let text =
            lines_of(&bytes).or_else(|why| if must_succeed { Ok(legible()) } else { Err(refuse(why)) })?;
        let (patterns, problems) = Self::lenient(path, text.lines());
        Ok((
            patterns,
            problems.into_iter().map(|(line, problem)| format!("{file}:{line}: {problem}")).collect(),
        ))
    }

    fn lenient<'a>(base: &TreePath, lines: impl Iterator<Item = &'a str>) -> (Self, Vec<(usize, String)>) {
        let mut builder = GitignoreBuilder::new(std::path::Path::new("/").join(base.relative()));
        let mut problems: Vec<_> = (1..)
            .zip(lines)
            .filter_map(|(number, line)| Some((number, add_line(&mut builder, line).err()?.to_string())))
            .collect();
        let built = builder.build().unwrap_or_else(|error| {
            problems.push((1, error.to_string()));
            Gitignore::empty()
        });
        (Self(built), problems)
    }

    /// Whether the patterns match `path`. `None` if no pattern matches, and false if the last match is a `!` pattern.
    pub fn names(&self, path: &TreePath, is_dir: bool) -> Option<bool> {
        if self.0.is_empty() {
            return None;
        }
        let verdict = self.0.matched(std::path::Path::new("/").join(path.relative()), is_dir);
        (!verdict.is_none()).then(|| verdict.is_ignore())
    }
}

/// git reads braces literally, and the `ignore` crate reads them as alternatives. A line with
/// braces is added both ways.
fn add_line(builder: &mut GitignoreBuilder, line: &str) -> Result<(), ignore::Error> {
    let literal = line.replace("\\{", "{").replace("\\}", "}").replace('{', "\\{").replace('}', "\\}");
    let as_choice = builder.add_line(None, line).map(drop);
    if literal == line { as_choice } else { builder.add_line(None, &literal).map(drop) }
}

/// Decodes an ignore file and converts its line endings to `\n`. The error says why the file cannot be decoded.
fn lines_of(bytes: &[u8]) -> Result<String, String> {
    let text = Text::of(bytes);
    match text.invalid_line(|line| !line.starts_with('#')) {
        _ if bytes.len() as u64 > MAX_IGNORE_BYTES => Err("it is larger than 1 MiB".to_owned()),
        _ if text.string.contains('\0') => Err("it has NUL bytes, as UTF-16 without a BOM has".to_owned()),
        _ if text.encoding != Encoding::default() && matches!(bytes, [.., 1..=255, b'\n']) => {
            Err(format!("it begins as {}, and ends in another encoding", text.encoding))
        }
        Some(number) => Err(format!("line {number} is not {}", text.encoding)),
        // Files that were joined with `cat` have a BOM in the middle.
        None => Ok(with_line_feeds(&text.string).replace('\u{feff}', "")),
    }
}

/// The `.belayignore` files from a directory up to the root. The nearest file with a matching pattern decides.
#[derive(Clone, Copy)]
pub(crate) struct IgnoreChain<'a> {
    pub patterns: &'a Patterns,
    pub outer: Option<&'a IgnoreChain<'a>>,
}

impl IgnoreChain<'_> {
    pub(crate) fn excludes(&self, path: &TreePath, is_dir: bool) -> bool {
        self.patterns
            .names(path, is_dir)
            .unwrap_or_else(|| self.outer.is_some_and(|outer| outer.excludes(path, is_dir)))
    }
}

/// Whether a file with this name can affect which paths are left out.
pub fn is_rule_file(name: &[u8]) -> bool {
    [IGNORE_FILE, CACHE_TAG].iter().chain(&PYTHON_MARKERS).any(|known| known.as_bytes() == name)
}

/// Whether `directory` is tagged as a cache by `CACHEDIR.TAG`. Python virtual environments have the tag too but do not
/// count, because an undo should cover the packages installed in them.
pub(crate) fn is_disposable_cache(directory: BorrowedFd) -> bool {
    read_start(directory, CACHE_TAG, CACHE_SIGNATURE.len() as u64).is_ok_and(|start| start == CACHE_SIGNATURE)
        && PYTHON_MARKERS.iter().all(|&marker| statat(directory, marker, AtFlags::SYMLINK_NOFOLLOW).is_err())
}

fn read_start(directory: BorrowedFd, name: &str, limit: u64) -> io::Result<Vec<u8>> {
    let file = File::from(openat(
        directory,
        name,
        OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC,
        Mode::empty(),
    )?);
    let mut bytes = Vec::new();
    file.take(limit).read_to_end(&mut bytes).map(|_| bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ignore_file_means_the_same_however_it_was_saved_or_says_why_not() {
        let wide = Vec::from_iter("\u{feff}# é\r\na\r\nb\r\n".encode_utf16().flat_map(u16::to_be_bytes));
        for bytes in [&b"#\ra\rb\r"[..], b"# caf\xe9\r\na\nb", b"\xef\xbb\xbf#\na\n\xef\xbb\xbfb\n", &wide] {
            assert_eq!(Vec::from_iter(lines_of(bytes).unwrap().lines().skip(1)), ["a", "b"]);
        }
        assert_eq!(lines_of(b"a\r\n#\xe9\rcaf\xe9/").unwrap_err(), "line 3 is not UTF-8");
        // PowerShell's `>>` appends UTF-16 to whatever is there.
        assert!(lines_of(b"a\nb\0\r\0\n\0").unwrap_err().contains("NUL"));
        assert!(lines_of(b"\xff\xfea\0\n\0secret\r\n").unwrap_err().contains("another encoding"));
    }

    #[test]
    fn braces_are_part_of_a_name_or_a_choice() {
        let (patterns, problems) =
            Patterns::lenient(&TreePath::default(), ["{{name}}", "*.{a,b}", "{open"].into_iter());
        let names = |name| patterns.names(&TreePath::default().join(name), false);
        assert_eq!((["{{name}}", "x.b", "{open"].map(names), problems), ([Some(true); 3], Vec::new()));
    }
}
