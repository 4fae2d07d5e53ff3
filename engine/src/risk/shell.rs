//! Walks a command line as bash would read it: lists, pipes, functions, substitutions and redirects.

use std::path::PathBuf;

use brush_parser::ast::{
    self, Command, CommandPrefixOrSuffixItem as Item, CompoundCommand as Compound, CompoundList,
    IoFileRedirectKind, IoFileRedirectTarget, IoRedirect, RedirectList,
};
use brush_parser::word::{self, WordPiece, WordPieceWithSource};
use brush_parser::{Parser, ParserOptions};

use super::{Effect, Outline, Place, Reach, Risk};

/// The parser recurses and backtracks, so beyond these a line is only cut into words.
const MAX_BYTES: usize = 32 << 10;
const MAX_BRACKETS: usize = 8;
const MAX_KEYWORDS: usize = 100;
const MAX_CASES: usize = 6;
/// Of lines within lines.
const MAX_DEPTH: usize = 8;
const HARMLESS_TARGETS: [&str; 5] = ["/dev/null", "/dev/stdout", "/dev/stderr", "/dev/tty", "/dev/fd/"];

pub(super) struct Walk<'a> {
    place: Place<'a>,
    /// Follows `cd`.
    directory: PathBuf,
    depth: usize,
    risk: Risk,
    pub(super) outline: Outline,
}

impl<'a> Walk<'a> {
    pub(super) fn new(place: Place<'a>) -> Self {
        Self {
            place,
            directory: place.directory.to_owned(),
            depth: 0,
            risk: Risk::NONE,
            outline: Outline::default(),
        }
    }

    /// Returns the risk of all that has been walked.
    pub(super) fn line(&mut self, line: &str) -> Risk {
        self.depth += 1;
        let parse = || Parser::new(line.as_bytes(), &ParserOptions::default()).parse_program().ok();
        match is_tame(line).then(parse).flatten() {
            _ if self.depth > MAX_DEPTH => self.note(Effect::Unknown, Reach::Files),
            Some(program) => {
                self.outline.ignores_status |= program.complete_commands.len() > 1;
                program.complete_commands.iter().for_each(|list| self.list(list));
            }
            None => {
                self.note(Effect::Unknown, Reach::Files);
                for part in line.split([';', '|', '&', '\n', '(', ')', '`', '{', '}']) {
                    let words: Vec<String> = part.split_whitespace().map(brush_parser::unquote_str).collect();
                    self.program(&words, "");
                }
            }
        }
        self.depth -= 1;
        self.risk
    }

    pub(super) fn note(&mut self, effect: Effect, reach: Reach) {
        self.risk = self.risk.and(Risk { effect, reach });
    }

    /// Something changes the file at `path`.
    pub(super) fn touch(&mut self, effect: Effect, path: &str) {
        if !HARMLESS_TARGETS.iter().any(|target| path.starts_with(target)) {
            self.note(effect, self.place.reach(&self.place.follow(&self.directory, path)));
            self.outline.touched.push(path.to_owned());
        }
    }

    pub(super) fn enter(&mut self, directory: &str) {
        self.directory = self.place.follow(&self.directory, directory);
    }

    /// Walks a program that another one runs.
    pub(super) fn nested(&mut self, words: &[String], input: &str) {
        self.depth += 1;
        if self.depth <= MAX_DEPTH {
            self.program(words, input)
        } else {
            self.note(Effect::Unknown, Reach::Files)
        }
        self.depth -= 1;
    }

    fn list(&mut self, list: &CompoundList) {
        let has_fallback = |item: &ast::CompoundListItem| {
            item.0.additional.iter().any(|next| matches!(next, ast::AndOr::Or(_)))
        };
        self.outline.ignores_status |= list.0.len() > 1 || list.0.iter().any(has_fallback);
        for (_, pipeline) in list.0.iter().flat_map(|item| item.0.iter()) {
            self.outline.has_pipe |= pipeline.seq.len() > 1;
            // What one prints is often in its own words, as with `echo`.
            pipeline.seq.iter().fold(String::new(), |piped, command| self.command(command, piped));
        }
    }

    /// Returns the text that it was given.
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
                self.compound(compound);
            }
            Command::Function(function) => self.compound(&function.body.0),
            Command::ExtendedTest(test, redirects) => {
                self.redirects(redirects.as_ref());
                self.substitutions(&test.to_string());
            }
        }
        input
    }

    fn compound(&mut self, compound: &Compound) {
        match compound {
            // The parser also takes two subshells, one inside the other, for this.
            Compound::Arithmetic(arithmetic) => {
                self.note(Effect::Unknown, Reach::Files);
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
        let outer = self.directory.clone();
        self.list(&subshell.list);
        self.directory = outer;
    }

    /// Returns it if it is a word.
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
        self.touch(effect, &path);
    }

    /// Its text without quotes. Variables stay as they are written.
    fn word(&mut self, word: &ast::Word) -> String {
        match word::parse(&word.value, &ParserOptions::default()) {
            Ok(pieces) => self.pieces(&word.value, &pieces),
            Err(_) => {
                self.note(Effect::Unknown, Reach::Files);
                brush_parser::unquote_str(&word.value)
            }
        }
    }

    /// In text where quotes mean nothing.
    fn substitutions(&mut self, text: &str) {
        match word::parse_heredoc(text, &ParserOptions::default()) {
            Ok(pieces) => drop(self.pieces(text, &pieces)),
            Err(_) => self.note(Effect::Unknown, Reach::Files),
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
                    self.line(line);
                    text += "$_";
                }
                // A default value or a sum may hold a substitution too.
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
