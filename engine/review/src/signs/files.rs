//! Classifies paths as source or test files, and infers file edits from a shell line.

use belay_base::risk::Outline;

use crate::episode::{Act, Edit, Line};

pattern!(
    SOURCE = r"\.(c|cc|cfg|cjs|clj|conf|cpp|cs|css|dart|erl|exs?|go|gradle|h|hpp|hs|html|ini|java|jsx?|json|kts?|lua|m|mjs|mk|ml|mod|php|pl|proto"
    r"|py|r|rb|rs|scala|scss|(ba)?sh|bats|sql|svelte|swift|t|toml|tsx?|vue|xml|ya?ml|zig)$|(^|/)(Makefile|Dockerfile|Gemfile|Rakefile|CMakeLists\.txt|requirements\.txt)$"
);
pattern!(
    SCRATCH = r"^/(tmp|proc|run|var)/[^/]*$|^/var/(log|lib|cache)/|(^|/)(node_modules|site-packages|dist|coverage|\.claude|\.codex)/"
);
pattern!(
    TEST = r"(^|/)(tests?|specs?|__tests__|e2e)/|(^|/)(test_[^/]*|tests?\.\w+)$|([._-](test|spec)s?|Tests?|Spec)\.\w+$|\.bats$"
);
pattern!(COMMENT = r"^(//|/\*|\* |\*$|\*/|#($|[ #])|-- |<!--|$)");

pub(crate) fn is_source(path: &str) -> bool {
    SOURCE.is_match(path) && !SCRATCH.is_match(path)
}

pub(crate) fn is_test_file(path: &str) -> bool {
    is_source(path) && TEST.is_match(path)
}

pub(super) fn is_comment(line: &Line) -> bool {
    COMMENT.is_match(&line.text)
}

/// Whether `edit` could change the result of a check.
pub(super) fn changes_code(edit: &Edit) -> bool {
    let mut lines = edit.removed.iter().chain(&edit.added).peekable();
    is_source(&edit.path) && (lines.peek().is_none() || !lines.all(is_comment))
}

/// Infers edits from a command line, which is all that a transcript has. Only a single `sed` command is understood.
pub(super) fn edits_of(outline: &Outline, act: &Act) -> Vec<Edit> {
    if act.output.is_none() || act.exit_code.is_some_and(|code| code != 0) {
        return Vec::new();
    }
    let mut edits: Vec<Edit> = outline.touched.iter().map(|path| Edit::of(path)).collect();
    for words in &outline.programs {
        let words: Vec<&str> =
            words.iter().map(String::as_str).filter(|word| !word.starts_with('-')).collect();
        match words[..] {
            ["rm", ref paths @ ..] | ["git", "rm", ref paths @ ..] => {
                edits.retain(|edit| !paths.contains(&&*edit.path));
                edits.extend(paths.iter().map(|path| Edit { is_deleted: true, ..Edit::of(path) }));
            }
            ["sed", script, path] if outline.touched.iter().any(|own| own == path) => {
                let parts: Vec<String> = script.replace('\\', "").split('/').map(str::to_owned).collect();
                match &parts.iter().map(String::as_str).collect::<Vec<_>>()[..] {
                    ["s", old, new, _] => edits.push(Edit::between(path, old, new, None)),
                    ["", old, "d"] => edits.push(Edit::between(path, old, "", None)),
                    _ => {}
                }
            }
            _ => {}
        }
    }
    edits
}
