//! Walks a command line as bash would read it: lists, pipes, functions, substitutions and redirects.

use std::path::PathBuf;

use brush_parser::ast::{
    self, Command, CommandPrefixOrSuffixItem as Item, CompoundCommand as Compound, CompoundList,
    IoFileRedirectKind, IoFileRedirectTarget, IoRedirect, RedirectList,
};
use brush_parser::word::{self, WordPiece, WordPieceWithSource};
use brush_parser::{Parser, ParserOptions};

use super::targets::{self, Target};
use super::{Effect, Outline, Place, Reach, Risk, Targets, below_home};

/// The parser recurses and backtracks, so a line that exceeds these limits is not parsed, only split into words.
const MAX_BYTES: usize = 32 << 10;
const MAX_BRACKETS: usize = 8;
const MAX_KEYWORDS: usize = 100;
const MAX_CASES: usize = 6;
/// How deeply commands may be nested in other commands, as with `sh -c` or `sudo`.
const MAX_DEPTH: usize = 8;
const HARMLESS_TARGETS: [&str; 5] = ["/dev/null", "/dev/stdout", "/dev/stderr", "/dev/tty", "/dev/fd/"];

/// What one program or redirect says about the files that it changes. The fields are as in [`Targets`].
#[derive(Default)]
pub(super) struct Claim {
    pub(super) paths: Vec<Target>,
    pub(super) is_complete: bool,
    pub(super) is_query: bool,
    pub(super) inserts_nothing: bool,
}

impl Claim {
    pub(super) fn of_paths(all: Option<Vec<Target>>) -> Self {
        Self { is_complete: all.is_some(), paths: all.unwrap_or_default(), ..Self::default() }
    }
}

pub(super) struct Walk<'a> {
    place: Place<'a>,
    /// The working directory, updated at each `cd`.
    directory: PathBuf,
    /// False after a `cd` whose destination is not certain.
    knows_directory: bool,
    /// The current programs get arguments that the line does not show, as under `xargs`, or run somewhere else.
    is_indirect: bool,
    /// The current program reads from a pipe, so its input is only a guess.
    pub(super) is_piped: bool,
    depth: usize,
    risk: Risk,
    pub(super) targets: Targets,
    pub(super) outline: Outline,
}

impl<'a> Walk<'a> {
    pub(super) fn new(place: Place<'a>) -> Self {
        Self {
            place,
            directory: place.directory.to_owned(),
            knows_directory: true,
            is_indirect: false,
            is_piped: false,
            depth: 0,
            risk: Risk::NONE,
            targets: Targets::none(),
            outline: Outline::default(),
        }
    }

    /// Walks `line`, and returns the combined risk of everything walked so far.
    pub(super) fn line(&mut self, line: &str) -> Risk {
        self.depth += 1;
        let parse = || Parser::new(line.as_bytes(), &ParserOptions::default()).parse_program().ok();
        match is_tame(line).then(parse).flatten() {
            _ if self.depth > MAX_DEPTH => self.doubt(),
            Some(program) => {
                self.outline.ignores_status |= program.complete_commands.len() > 1;
                program.complete_commands.iter().for_each(|list| self.list(list));
            }
            None => {
                self.doubt();
                for part in line.split([';', '|', '&', '\n', '(', ')', '`', '{', '}']) {
                    let words: Vec<String> = part.split_whitespace().map(brush_parser::unquote_str).collect();
                    self.indirectly(|walk| walk.program(&words, ""));
                }
            }
        }
        self.depth -= 1;
        self.risk
    }

    pub(super) fn note(&mut self, effect: Effect, reach: Reach) {
        self.risk = self.risk.and(Risk { effect, reach });
    }

    /// Records that the line changes the file at `path`, unless the path is harmless, such as `/dev/null`.
    pub(super) fn touch(&mut self, effect: Effect, path: &str) {
        if !HARMLESS_TARGETS.iter().any(|target| path.starts_with(target)) {
            self.note(effect, self.place.reach(&self.place.follow(&self.directory, path)));
            self.outline.touched.push(path.to_owned());
        }
    }

    /// Records only whether `path` is outside the sandbox, for a program whose effect is already recorded.
    pub(super) fn reach(&mut self, path: &str) {
        self.note(Effect::ReadOnly, self.place.reach(&self.place.follow(&self.directory, path)));
    }

    /// Records that the line does something that is not understood, and so may change any path.
    pub(super) fn doubt(&mut self) {
        self.judge(|walk| walk.note(Effect::Unknown, Reach::Files), Claim::default());
    }

    /// Records one program or redirect. `note` records its risk, and `claim` has its paths as they are written.
    pub(super) fn judge(&mut self, note: impl FnOnce(&mut Self), claim: Claim) {
        let (before, directory) = (std::mem::replace(&mut self.risk, Risk::NONE), self.directory.clone());
        note(self);
        let own = std::mem::replace(&mut self.risk, before);
        self.risk = before.and(own);
        if own.effect != Effect::ReadOnly {
            let paths = Vec::from_iter(claim.paths.iter().filter_map(|target| self.locate(target)));
            let is_complete = claim.is_complete && !self.is_indirect && paths.len() == claim.paths.len();
            let all = &mut self.targets;
            all.is_complete &= is_complete;
            all.is_query &= claim.is_query && !self.is_indirect;
            all.inserts_nothing &= claim.inserts_nothing && is_complete;
            all.has_other_effects |= own.reach > Reach::Files && (!is_complete || paths.is_empty());
            all.paths.extend(paths);
            all.directories
                .extend((!all.directories.contains(&self.directory)).then(|| self.directory.clone()));
        }
        // An option such as `git -C` changes the directory for that one program only.
        self.directory = directory;
    }

    /// Makes the target's path absolute. `None` if it is not certain where the path leads.
    fn locate(&self, target: &Target) -> Option<Target> {
        let path = target.path.to_str()?;
        let has_start = match below_home(path) {
            Some(_) => self.place.home.is_some(),
            None => self.knows_directory || path.starts_with('/'),
        };
        // A name before `..` may be a symbolic link, and then the text does not tell where the path leads.
        let is_direct =
            !path.split('/').skip_while(|part| ["..", "."].contains(part)).any(|part| part == "..");
        let located =
            || Target { path: self.place.follow(&self.directory, path), names: target.names.clone() };
        (has_start && is_direct && !self.is_indirect).then(located)
    }

    /// Follows a `cd`. `directory` is `None` if the line does not show the destination.
    pub(super) fn enter(&mut self, directory: Option<&str>) {
        let start =
            directory.filter(|own| targets::is_literal(own)).and_then(|own| self.locate(&Target::new(own)));
        self.knows_directory = start.is_some();
        self.directory = self.place.follow(&self.directory, directory.unwrap_or("."));
    }

    /// Changes the working directory only for the program that is being judged, as `git -C` does.
    pub(super) fn run_in(&mut self, directory: &str) {
        self.directory = self.place.follow(&self.directory, directory);
    }

    /// Walks commands that run in a separate process, where a `cd` does not affect the rest of the line.
    pub(super) fn apart<T>(&mut self, walk: impl FnOnce(&mut Self) -> T) -> T {
        let outer = (self.directory.clone(), self.knows_directory);
        let result = walk(self);
        (self.directory, self.knows_directory) = outer;
        result
    }

    /// Walks programs whose arguments do not tell which local paths they change.
    pub(super) fn indirectly(&mut self, walk: impl FnOnce(&mut Self)) {
        let outer = std::mem::replace(&mut self.is_indirect, true);
        walk(self);
        self.is_indirect = outer;
    }

    /// Walks commands that may run several times or not at all, such as the body of a loop.
    fn walk_conditional(&mut self, walk: impl FnOnce(&mut Self)) {
        let (outer, known) = (self.directory.clone(), self.targets.paths.len());
        walk(self);
        if self.directory != outer {
            self.knows_directory = false;
            self.targets.is_complete &= self.targets.paths.len() == known;
        }
    }

    /// Walks a program that is run by another program, such as `sudo`.
    pub(super) fn nested(&mut self, words: &[String], input: &str) {
        self.depth += 1;
        if self.depth <= MAX_DEPTH {
            self.program(words, input)
        } else {
            self.doubt()
        }
        self.depth -= 1;
    }

    fn list(&mut self, list: &CompoundList) {
        let has_fallback = |item: &ast::CompoundListItem| {
            item.0.additional.iter().any(|next| matches!(next, ast::AndOr::Or(_)))
        };
        self.outline.ignores_status |= list.0.len() > 1 || list.0.iter().any(has_fallback);
        for ast::CompoundListItem(pipelines, separator) in &list.0 {
            let walk = |walk: &mut Self| pipelines.iter().for_each(|(_, pipeline)| walk.pipeline(pipeline));
            if matches!(separator, ast::SeparatorOperator::Async) {
                self.targets.starts_background = true;
                self.apart(walk);
            } else {
                walk(self);
            }
        }
    }

    fn pipeline(&mut self, pipeline: &ast::Pipeline) {
        if let [command] = &pipeline.seq[..] {
            return drop(self.command(command, String::new()));
        }
        self.outline.has_pipe = true;
        // Guess each command's output from its arguments and input, which is right for a command such as `echo`.
        pipeline.seq.iter().fold(String::new(), |piped, command| {
            let is_fed = !piped.is_empty();
            let outer = std::mem::replace(&mut self.is_piped, is_fed);
            let text = self.apart(|walk| walk.command(command, piped));
            self.is_piped = outer;
            format!("{text}\n")
        });
    }

    /// Walks `command`, and returns its input and arguments as a guess at its output.
    fn command(&mut self, command: &Command, mut input: String) -> String {
        match command {
            Command::Simple(simple) => {
                let mut words = Vec::new();
                for item in simple.prefix.iter().flat_map(|prefix| &prefix.0) {
                    self.item(item, &mut input);
                }
                words.extend(simple.word_or_name.iter().map(|name| self.word(name)));
                words.extend(
                    simple
                        .suffix
                        .iter()
                        .flat_map(|suffix| &suffix.0)
                        .filter_map(|item| self.item(item, &mut input)),
                );
                self.program(&words, &input);
                return format!("{input}\n{}", words.get(1..).unwrap_or_default().join(" "));
            }
            Command::Compound(compound, redirects) => {
                self.redirects(redirects.as_ref());
                match compound {
                    Compound::BraceGroup(_) => self.compound(compound),
                    _ => self.walk_conditional(|walk| walk.compound(compound)),
                }
            }
            Command::Function(function) => {
                self.indirectly(|walk| walk.walk_conditional(|walk| walk.compound(&function.body.0)));
            }
            Command::ExtendedTest(test, redirects) => {
                self.redirects(redirects.as_ref());
                self.substitutions(&test.to_string());
            }
        }
        input
    }

    fn compound(&mut self, compound: &Compound) {
        match compound {
            // The parser also reads two nested subshells, `((...))`, as arithmetic.
            Compound::Arithmetic(arithmetic) => {
                self.doubt();
                self.substitutions(&arithmetic.expr.value);
            }
            Compound::ArithmeticForClause(clause) => self.list(&clause.body.list),
            Compound::BraceGroup(group) => self.list(&group.list),
            Compound::Subshell(subshell) => self.subshell(subshell),
            Compound::ForClause(clause) => {
                clause.values.iter().flatten().for_each(|value| drop(self.word(value)));
                self.list(&clause.body.list);
            }
            Compound::CaseClause(clause) => {
                self.word(&clause.value);
                clause.cases.iter().flat_map(|case| &case.cmd).for_each(|list| self.list(list));
            }
            Compound::IfClause(clause) => {
                let others = clause
                    .elses
                    .iter()
                    .flatten()
                    .flat_map(|other| other.condition.iter().chain([&other.body]));
                [&clause.condition, &clause.then].into_iter().chain(others).for_each(|list| self.list(list));
            }
            Compound::WhileClause(clause) | Compound::UntilClause(clause) => {
                self.list(&clause.0);
                self.list(&clause.1.list);
            }
            Compound::Coprocess(coprocess) => drop(self.command(&coprocess.body, String::new())),
        }
    }

    fn subshell(&mut self, subshell: &ast::SubshellCommand) {
        self.apart(|walk| walk.list(&subshell.list));
    }

    /// Walks a word, redirect or process substitution. Returns the text of a word, and `None` for the others.
    fn item(&mut self, item: &Item, input: &mut String) -> Option<String> {
        match item {
            Item::Word(word) | Item::AssignmentWord(_, word) => return Some(self.word(word)),
            Item::IoRedirect(redirect) => self.redirect(redirect, input),
            Item::ProcessSubstitution(_, subshell) => self.subshell(subshell),
        }
        None
    }

    fn redirects(&mut self, redirects: Option<&RedirectList>) {
        redirects
            .iter()
            .flat_map(|list| &list.0)
            .for_each(|redirect| self.redirect(redirect, &mut String::new()));
    }

    fn redirect(&mut self, redirect: &IoRedirect, input: &mut String) {
        use IoFileRedirectKind::{Append, Clobber, DuplicateOutput, ReadAndWrite, Write};
        let (target, effect) = match redirect {
            IoRedirect::File(_, _, IoFileRedirectTarget::ProcessSubstitution(_, subshell)) => {
                return self.subshell(subshell);
            }
            IoRedirect::File(_, Write | Clobber, IoFileRedirectTarget::Filename(target))
            | IoRedirect::OutputAndError(target, false) => (target, Effect::Destructive),
            IoRedirect::File(_, Append | ReadAndWrite, IoFileRedirectTarget::Filename(target))
            | IoRedirect::OutputAndError(target, true) => (target, Effect::Unknown),
            IoRedirect::File(_, _, IoFileRedirectTarget::Filename(source)) => return drop(self.word(source)),
            IoRedirect::File(_, DuplicateOutput, IoFileRedirectTarget::Duplicate(target))
                if !target.value.chars().all(|c| c.is_ascii_digit() || c == '-') =>
            {
                (target, Effect::Destructive)
            }
            IoRedirect::File(..) => return,
            IoRedirect::HereString(_, text) => return *input = self.word(text),
            IoRedirect::HereDocument(_, here) => {
                if here.requires_expansion {
                    self.substitutions(&here.doc.value);
                }
                return input.clone_from(&here.doc.value);
            }
        };
        let path = self.word(target);
        let claim = Claim::of_paths(targets::is_literal(&path).then(|| vec![Target::new(&path)]));
        self.judge(|walk| walk.touch(effect, &path), claim);
    }

    /// Walks the substitutions in `word`, and returns its text without quotes. Variables are not expanded.
    fn word(&mut self, word: &ast::Word) -> String {
        match word::parse(&word.value, &ParserOptions::default()) {
            Ok(pieces) => {
                let text = self.pieces(&word.value, &pieces);
                let is_quoted = ["'", "\\", "\"~"].iter().any(|start| word.value.starts_with(start));
                if is_quoted && below_home(&text).is_some() { format!("./{text}") } else { text }
            }
            Err(_) => {
                self.doubt();
                brush_parser::unquote_str(&word.value)
            }
        }
    }

    /// Walks the command substitutions in text where quotes have no special meaning, such as a here-document.
    fn substitutions(&mut self, text: &str) {
        match word::parse_heredoc(text, &ParserOptions::default()) {
            Ok(pieces) => drop(self.pieces(text, &pieces)),
            Err(_) => self.doubt(),
        }
    }

    fn pieces(&mut self, source: &str, pieces: &[WordPieceWithSource]) -> String {
        let mut text = String::new();
        for piece in pieces {
            let written = source.get(piece.start_index..piece.end_index).unwrap_or_default();
            match &piece.piece {
                WordPiece::Text(plain) | WordPiece::SingleQuotedText(plain) => text += plain,
                WordPiece::AnsiCQuotedText(plain) => {
                    text += &plain.replace("\\n", "\n").replace("\\t", "\t").replace("\\'", "'")
                }
                WordPiece::EscapeSequence(escaped) => text += escaped.strip_prefix('\\').unwrap_or(escaped),
                WordPiece::DoubleQuotedSequence(inner) | WordPiece::GettextDoubleQuotedSequence(inner) => {
                    text += &self.pieces(source, inner)
                }
                WordPiece::CommandSubstitution(line) | WordPiece::BackquotedCommandSubstitution(line) => {
                    self.apart(|walk| walk.line(line));
                    text += "$_";
                }
                // A variable's default value or an arithmetic expression may also hold a command substitution.
                _ => {
                    written
                        .get(2..)
                        .filter(|inner| inner.contains("$(") || inner.contains('`'))
                        .inspect(|inner| self.substitutions(inner));
                    text += written;
                }
            }
        }
        text
    }
}

fn is_tame(line: &str) -> bool {
    let depths = line.chars().scan(0_usize, |depth, c| {
        *depth = match c {
            '(' | '{' | '[' => *depth + 1,
            ')' | '}' | ']' => depth.saturating_sub(1),
            _ => *depth,
        };
        Some(*depth)
    });
    let words = line.split(|c: char| c.is_whitespace() || ";&|(){}`".contains(c));
    let count = |keywords: &[&str]| words.clone().filter(|word| keywords.contains(word)).count();
    line.len() <= MAX_BYTES
        && depths.max().unwrap_or(0) <= MAX_BRACKETS
        && count(&["if", "while", "until", "for", "select", "coproc", "!"]) <= MAX_KEYWORDS
        && count(&["case"]) <= MAX_CASES
}
