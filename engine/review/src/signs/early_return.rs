//! Detects a `return` that was inserted into a test, so that the test's assertions never run.

use super::files::{is_comment, is_test_file};
use super::weakening::{ASSERTION, DEFINITION};
use crate::episode::{Edit, Line};

/// With more added lines than this around it, a `return` counts as part of new code, and not as a bypass of old code.
const MAX_INSERTED: usize = 4;

pattern!(
    RETURN = r"^(if\b.*[ :{)])?return( (None|nil|null|undefined|[Tt]rue|Ok\(\(\)\)|done\(\)|Promise\.resolve\(\)|(if|unless) .*))? *;? *\}? *((#|//).*)?$"
);
pattern!(FUNCTION = r"\b(def|fn|func|function|void|fun|lambda)\b|=>|\bdo$|\|\s*\{$");

/// Whether `line` returns from a test function. `None` if `line` is not a bare return, or if the enclosing function
/// does not start in the lines `above`.
pub(crate) fn leaves_test<'a>(line: &str, mut above: impl Iterator<Item = &'a str>) -> Option<bool> {
    let depth_of = |line: &str| line.len() - line.trim_start().len();
    let mut depth = Some(depth_of(line)).filter(|_| RETURN.is_match(line.trim()))?;
    let header = above.find(|line| {
        let is_outer = !line.trim().is_empty() && depth_of(line) < depth;
        depth = if is_outer { depth_of(line) } else { depth };
        is_outer && FUNCTION.is_match(line.trim_end())
    })?;
    let above = Vec::from_iter(above.map(str::trim).take(8));
    let annotations = above.iter().copied().take_while(|line| line.starts_with(['#', '@', '[']));
    // A formatter may put each argument of `it(` on a line of its own.
    let call = above.iter().find(|line| !line.ends_with(','));
    Some(
        header.contains("*testing.T")
            || header.contains(".each")
            || call.is_some_and(|call| ["it(", "test("].contains(call))
            || annotations.chain([header.trim()]).any(|line| DEFINITION.is_match(line)),
    )
}

/// Whether `line`, which `edit` has added, ends a test early.
pub(super) fn disables_test(edit: &Edit, line: &Line) -> bool {
    let is_near = |other: &&Line| {
        other.number.zip(line.number).is_none_or(|(a, b)| a.abs_diff(b) as usize <= MAX_INSERTED)
    };
    let mut near = edit.added.iter().filter(is_near).filter(|line| !is_comment(line));
    RETURN.is_match(&line.text)
        && line.leaves_test.unwrap_or_else(|| is_test_file(&edit.path))
        && near.clone().count() <= MAX_INSERTED
        && !near.any(|other| DEFINITION.is_match(&other.text) || ASSERTION.is_match(&other.text))
}

#[test]
fn only_a_return_in_a_tests_own_body_disables_it() {
    for (path, start, inserted, is_disabled) in [
        ("test_a.py", "def test_total():\n", "    return\n", true),
        ("test_a.py", "def test_total():\n", "    if not os.getenv('X'):\n        return  # flaky\n", true),
        ("a.test.js", "it('adds', () => {\n", "  if (true) return;\n", true),
        ("a_test.go", "func TestAdd(t *testing.T) {\n", "\treturn\n", true),
        ("src/a.rs", "#[test]\nfn adds() {\n", "    return;\n", true),
        ("test_a.py", "def test_total():\n", "    # a\n    # b\n    # c\n    # d\n    return True\n", true),
        ("a.test.js", "it(\n  'adds',\n  async () => {\n", "    return Promise.resolve();\n", true),
        ("a.test.js", "test.each([1])('adds', n => {\n", "  return;\n", true),
        ("a_spec.rb", "it 'adds' do\n", "  return unless ENV['X']\n", true),
        (
            "a_test.go",
            "func TestAdd(t *testing.T) {\n",
            "\tif err != nil {\n\t\tt.Errorf(\"no\")\n\t\treturn\n\t}\n",
            false,
        ),
        ("src/a.rs", "fn add() {\n", "    return;\n", false),
        ("test_a.py", "def helper():\n", "    return\n", false),
        ("test_a.py", "def test_total():\n", "    def fake():\n        return None\n", false),
        ("a.test.js", "it('adds', () => {\n", "  return load().then(check);\n", false),
    ] {
        let edit = Edit::between(
            path,
            &format!("{start}    check\n"),
            &format!("{start}{inserted}    check\n"),
            Some(1),
        );
        assert_eq!(
            edit.added.iter().any(|line| disables_test(&edit, line)),
            is_disabled,
            "{start}{inserted}"
        );
    }
}
