//! Syntax highlighting. Colours are given as theme roles, so a file needs no second pass for another theme.

use std::sync::LazyLock;

use belay_themes::Role;
use belay_tree::diff::Side;
use syntect::parsing::{ParseState, Scope, ScopeStack, SyntaxSet};

/// A line longer than this is not highlighted, because some grammars take quadratic time.
const MAX_LINE_BYTES: usize = 1000;

static SYNTAXES: LazyLock<SyntaxSet> = LazyLock::new(two_face::syntax::extra_no_newlines);
/// The theme role for each prefix of a syntax scope. The first match wins.
static ROLES: LazyLock<Vec<(Scope, Option<Role>)>> = LazyLock::new(|| {
    let roles = [
        ("comment", Some(Role::Comment)),
        ("string", Some(Role::String)),
        ("keyword.operator.logical", Some(Role::Keyword)),
        ("keyword.operator", None),
        ("keyword", Some(Role::Keyword)),
        ("storage", Some(Role::Keyword)),
        ("constant", Some(Role::Constant)),
        ("entity.name.function", Some(Role::Function)),
        ("entity.name.tag", Some(Role::Function)),
        ("variable.function", Some(Role::Function)),
        ("support.function", Some(Role::Function)),
        ("entity.name", Some(Role::Type)),
        ("support.type", Some(Role::Type)),
        ("support.class", Some(Role::Type)),
        ("markup.heading", Some(Role::Keyword)),
        ("markup.raw", Some(Role::String)),
    ];
    roles.into_iter().filter_map(|(name, role)| Some((Scope::new(name).ok()?, role))).collect()
});

/// A line's colours, as pairs of a byte offset and the role that applies from there to the next offset.
pub type LineColours = Box<[(u32, Option<Role>)]>;

/// The colours of each line highlighted so far, for the old side and the new side.
pub type Colours = [Vec<LineColours>; 2];

/// Yields each line's colours, from the start of the file. Yields nothing if the file's language is not known.
pub fn colour<'a>(file_name: &str, side: &'a Side) -> impl Iterator<Item = LineColours> + use<'a> {
    let syntax = (SYNTAXES.find_syntax_by_extension(file_name))
        .or_else(|| SYNTAXES.find_syntax_by_extension(file_name.rsplit_once('.')?.1))
        .or_else(|| {
            SYNTAXES
                .find_syntax_by_first_line(Some(side.line(0)).filter(|line| line.len() <= MAX_LINE_BYTES)?)
        });
    let mut parser = syntax.map(ParseState::new);
    let mut scopes = ScopeStack::new();
    (0..side.line_count()).map_while(move |number| {
        let line = Some(side.line(number)).filter(|line| line.len() <= MAX_LINE_BYTES);
        let mut runs = vec![(0, role(&scopes))];
        for (offset, step) in parser.as_mut()?.parse_line(line.unwrap_or(""), &SYNTAXES).ok()? {
            scopes.apply(&step).ok()?;
            runs.pop_if(|last| last.0 == offset as u32);
            runs.push((offset as u32, role(&scopes)));
        }
        runs.dedup_by_key(|run| run.1);
        Some(runs.into())
    })
}

fn role(scopes: &ScopeStack) -> Option<Role> {
    let role_of =
        |scope: &Scope| ROLES.iter().find(|(prefix, _)| prefix.is_prefix_of(*scope)).map(|(_, role)| *role);
    scopes.as_slice().iter().rev().find_map(role_of).flatten()
}
