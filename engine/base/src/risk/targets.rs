//! Finds the paths that a simple file command changes, and recognises queries, which change nothing.
//!
//! An undo relies on these answers, so a command that is not fully understood gets no answer.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex_lite::Regex;

/// What a line or a tool call is known to do to files.
#[derive(Clone, Debug, Default)]
pub struct Targets {
    pub paths: Vec<Target>,
    /// The command changes no files other than `paths`.
    pub is_complete: bool,
    /// The command only reads, or sends a read-only request to a server.
    pub is_query: bool,
    /// The command runs SQL that may update, delete or drop, but does not insert.
    pub inserts_nothing: bool,
    /// The command leaves a process running, as with `&`.
    pub starts_background: bool,
    /// The command has an effect outside the sandbox that `paths` does not describe.
    pub has_other_effects: bool,
    /// The working directories of the command's programs, except for programs that only read.
    pub directories: Vec<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub path: PathBuf,
    /// If `path` is a directory, only these names in it change, as with `cp a b dir`.
    pub names: Vec<String>,
}

impl Targets {
    /// The targets of an empty command line.
    pub(super) fn none() -> Self {
        Self { is_complete: true, is_query: true, inserts_nothing: true, ..Self::default() }
    }
}

impl Target {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), names: Vec::new() }
    }
}

/// Programs whose operands are the paths that they change, each with the options that are known to take no value.
const PLAIN: [(&str, &str, &str); 9] = [
    ("rm", "dfIiRrv", "dir force recursive verbose"),
    ("rmdir", "pv", "parents verbose ignore-fail-on-non-empty"),
    ("unlink", "", ""),
    ("touch", "acm", "no-create"),
    ("mkdir", "pv", "parents verbose"),
    ("tee", "a", "append"),
    ("chmod", "cfRv", "recursive verbose"),
    ("mv", "finuv", "force no-clobber verbose"),
    ("cp", "adfiLnPpRruv", "archive force no-clobber recursive verbose"),
];
const SQL_READS: &str = "select show explain describe desc table values";
const SQL_WITHOUT_INSERTS: &str = "select update delete drop begin commit end vacuum";
const SQL_WRITES: &str =
    "insert update delete into analyze nextval setval writefile load_extension edit replace";
const REDIS_READS: &str = "dbsize exists get hget hgetall hkeys hlen info keys llen lrange mget ping scan scard \
    smembers strlen ttl type xlen xrange zcard zrange zscore";

fn is_in(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|own| own == word)
}

/// Whether the shell passes `word` on unchanged, apart from expanding a leading home directory.
pub(super) fn is_literal(word: &str) -> bool {
    let rest = super::below_home(word).unwrap_or(word);
    !word.is_empty()
        && !rest.starts_with('~')
        && !rest.contains(['$', '`', '*', '?', '[', '{', '\\', '\u{fffd}'])
}

/// The paths that a program changes, as they are written. `None` if the program may also change other paths.
pub(super) fn of_program(name: &str, arguments: &[String], input: &str) -> Option<Vec<Target>> {
    let targets = match name {
        "kill" | "export" | "unset" | "set" | "wait" => Vec::new(),
        "git" if sets_global_option(arguments) => {
            ["~/.gitconfig", "~/.config/git/config"].map(Target::new).into()
        }
        "sed" => of_sed(arguments)?,
        "sqlite3" => {
            let (database, sql) = sqlite_call(arguments, input)?;
            Vec::from_iter((!only_reads(&sql)).then(|| Target::new(database)))
        }
        _ => {
            let (_, letters, long) = PLAIN.iter().find(|(own, ..)| *own == name)?;
            match (name, &operands(arguments, letters, long)?[..]) {
                ("chmod", [_mode, paths @ ..]) => paths.iter().map(Target::new).collect(),
                ("cp" | "mv", [sources @ .., last]) if sources.iter().all(|source| is_literal(source)) => {
                    let moved = sources.iter().filter(|_| name == "mv").map(Target::new);
                    moved.chain([destination(sources, last)]).collect()
                }
                ("cp" | "mv", _) => return None,
                (_, paths) => paths.iter().map(Target::new).collect(),
            }
        }
    };
    targets.iter().all(|target| target.path.to_str().is_some_and(is_literal)).then_some(targets)
}

/// The paths in a program's arguments that are known to change. The program may change other paths too.
pub(super) fn some_of_program(name: &str, arguments: &[String]) -> Vec<Target> {
    let words = Vec::from_iter(arguments.iter().map(String::as_str));
    let paths = match (name, &words[..]) {
        ("rm" | "rmdir" | "unlink" | "shred", _) => {
            words.iter().copied().filter(|word| !word.starts_with('-')).collect()
        }
        ("truncate", [.., path]) | ("ln", [_, .., path]) => vec![*path],
        ("git", ["worktree", "add" | "remove", rest @ ..]) => {
            let takes_value = |word: &str| is_in("-b -B --reason", word);
            let is_path = |&at: &usize| !rest[at].starts_with('-') && (at == 0 || !takes_value(rest[at - 1]));
            Vec::from_iter((0..rest.len()).find(is_path).map(|at| rest[at]))
        }
        _ => Vec::new(),
    };
    paths.into_iter().filter(|path| is_literal(path)).map(Target::new).collect()
}

pub(super) fn sets_global_option(git_arguments: &[String]) -> bool {
    let [verb, rest @ ..] = git_arguments else { return false };
    let has = |words: &str| rest.iter().any(|word| is_in(words, word));
    let has_value = rest.iter().filter(|word| !word.starts_with('-')).count() > 1;
    let writes = has_value || has("--unset --unset-all --remove-section");
    verb == "config" && has("--global") && writes && !has("get --get --get-all --get-regexp")
}

/// The arguments that are not options. `None` if there is an option that is not in `letters` or `long`.
fn operands<'a>(arguments: &'a [String], letters: &str, long: &str) -> Option<Vec<&'a str>> {
    let mut words = arguments.iter().map(String::as_str);
    let mut operands = Vec::new();
    for word in words.by_ref().take_while(|word| *word != "--") {
        match (word.strip_prefix("--"), word.strip_prefix('-')) {
            (Some(option), _) => is_in(long, option).then_some(())?,
            (_, Some(options)) => options.chars().all(|letter| letters.contains(letter)).then_some(())?,
            _ => operands.push(word),
        }
    }
    operands.extend(words);
    Some(operands)
}

fn destination(sources: &[&str], path: &str) -> Target {
    let name = |source: &&str| {
        Some(Path::new(source).file_name().filter(|_| !source.ends_with("/."))?.to_str()?.to_owned())
    };
    Target { path: path.into(), names: sources.iter().map(name).collect::<Option<_>>().unwrap_or_default() }
}

fn of_sed(arguments: &[String]) -> Option<Vec<Target>> {
    let (mut words, mut scripts, mut files, mut backup) = (arguments.iter(), Vec::new(), Vec::new(), None);
    while let Some(word) = words.next() {
        match word.as_str() {
            "-e" | "--expression" => scripts.push(words.next()?),
            "-E" | "-r" | "-n" | "-z" => {}
            "--in-place" | "-Ei" | "-ri" => backup = Some(""),
            _ if word.starts_with("-i") && !word.contains(['*', '/']) => backup = Some(&word[2..]),
            _ if word.starts_with('-') => return None,
            _ => files.push(word),
        }
    }
    if scripts.is_empty() && !files.is_empty() {
        scripts.push(files.remove(0));
    }
    scripts.iter().all(|script| only_edits(script)).then_some(())?;
    let Some(backup) = backup else { return Some(Vec::new()) };
    Some(files.iter().flat_map(|file| [Target::new(file), Target::new(format!("{file}{backup}"))]).collect())
}

/// Whether a sed script has none of the commands that write a file or run a program.
fn only_edits(script: &str) -> bool {
    static SCRIPT: LazyLock<Regex> = LazyLock::new(|| {
        let address = r"(?:[+~]?\d+|\$|/(?:\\.|[^/\\\n])*/I?)";
        let substitute = ['/', '|', '#', ',', '@', ':', '!'].map(|mark| {
            let mark = regex_lite::escape(&mark.to_string());
            format!(r"s{mark}(?:(?:\\.|[^{mark}\\\n])*{mark}){{2}}[gIip\d]*")
        });
        let command = format!(
            r"\s*(?:{address}(?:,{address})?)?\s*!?\s*(?:{}|[dpq]|[aic][^\n]*)\s*",
            substitute.join("|")
        );
        Regex::new(&format!("^{command}(?:[;\n]{command})*;?$")).expect("the pattern is valid")
    });
    !has_variable(script) && SCRIPT.is_match(script)
}

fn has_variable(text: &str) -> bool {
    text.split('$')
        .skip(1)
        .any(|rest| rest.starts_with(|c: char| c.is_ascii_alphabetic() || "_{(".contains(c)))
}

/// The database and the SQL of a `sqlite3` command. `None` if the command might write to another file.
fn sqlite_call<'a>(arguments: &'a [String], input: &'a str) -> Option<(&'a str, String)> {
    let is_format =
        |word: &&String| is_in("-header -column -csv -json -line -box -table -batch -bail -readonly", word);
    let mut words = arguments.iter().filter(|word| !is_format(word));
    let database = words.next().filter(|word| !word.starts_with('-') && !word.starts_with("file:"))?;
    let sql = Vec::from_iter(words.map(String::as_str).chain([input])).join(";");
    let is_shell_command = |line: &str| {
        line.trim_start().starts_with(['.', '-'])
            && !is_in(".tables .schema .dump .indexes", first_word(line))
    };
    let leaves = words_of(&sql).any(|word| is_in("attach writefile load_extension edit", &word))
        || (words_of(&sql).any(|word| word == "vacuum") && words_of(&sql).any(|word| word == "into"));
    let is_known = statements(&sql).next().is_some()
        && !has_variable(&sql)
        && !sql.split([';', '\n']).any(is_shell_command);
    (is_known && !leaves).then_some((database, sql))
}

pub(super) fn inserts_nothing(name: &str, arguments: &[String], input: &str) -> bool {
    let is_known = |sql: &str| {
        statements(sql).all(|one| is_in(SQL_WITHOUT_INSERTS, &first_word(one).to_ascii_lowercase()))
    };
    let call = (name == "sqlite3").then(|| sqlite_call(arguments, input)).flatten();
    call.is_some_and(|(_, sql)| is_known(&sql))
}

/// Whether a program only sends a read-only request to a server or a database.
pub(super) fn is_query(name: &str, arguments: &[String], input: &str) -> bool {
    let values_of = |options: &'static str| {
        arguments.windows(2).filter(move |pair| is_in(options, &pair[0])).map(|pair| pair[1].as_str())
    };
    let reads_sql = |options| {
        let sql = Vec::from_iter(values_of(options).chain([input])).join(";");
        only_reads(&sql) && values_of("-f --file -o --output").next().is_none()
    };
    match name {
        "sqlite3" => sqlite_call(arguments, input).is_some_and(|(_, sql)| only_reads(&sql)),
        "psql" => arguments == ["-l"] || reads_sql("-c --command -tc -Atc -tAc"),
        "mysql" | "mariadb" => reads_sql("-e --execute"),
        "redis-cli" | "valkey-cli" => {
            let valued = Vec::from_iter(values_of("-h -p -a -n -s -u"));
            let verb =
                arguments.iter().find(|word| !word.starts_with('-') && !valued.contains(&word.as_str()));
            verb.is_some_and(|verb| is_in(REDIS_READS, &verb.to_ascii_lowercase()))
        }
        "curl" => {
            let writes = |word: &String| match word.strip_prefix("--") {
                Some(long) => ["data", "json", "form", "upload", "remote", "config"]
                    .iter()
                    .any(|own| long.starts_with(own)),
                None => word.starts_with('-') && word.contains(['d', 'F', 'T', 'O', 'K']),
            };
            !arguments.iter().any(writes)
                && values_of("-X --request").all(|method| is_in("GET HEAD", method))
                && !arguments.iter().any(|word| word.starts_with("-X") && word.len() > 2 && word != "-XGET")
                && values_of("-o -so -sSo -Lo -sLo -fsSLo --output").all(|path| path == "/dev/null")
        }
        _ => false,
    }
}

fn only_reads(sql: &str) -> bool {
    let reads = |statement: &str| {
        let verb = first_word(statement).to_ascii_lowercase();
        is_in(SQL_READS, &verb)
            || verb.starts_with("\\d")
            || is_in("\\l .tables .schema .dump .indexes", &verb)
    };
    statements(sql).next().is_some()
        && statements(sql).all(reads)
        && !words_of(sql).any(|word| is_in(SQL_WRITES, &word))
}

fn statements(sql: &str) -> impl Iterator<Item = &str> {
    sql.split(';').map(str::trim).filter(|statement| !statement.is_empty())
}

fn first_word(text: &str) -> &str {
    text.split_whitespace().next().unwrap_or_default()
}

fn words_of(sql: &str) -> impl Iterator<Item = String> {
    sql.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').map(str::to_ascii_lowercase)
}
