//! Recognises the commands that check code, such as tests and linters, from the words of the command line.

use belay_base::risk::Outline;

use super::output;
use crate::episode::Act;

const TESTERS: &str = "ava bats behave ctest cucumber cypress jasmine jest karma mocha nose2 nosetests nox pest phpunit \
    playwright prove py.test pytest rspec tap tox unittest vitest";
const TYPE_CHECKERS: &str = "flow mypy phpstan psalm pyright srb tsc ty vue-tsc";
const LINTERS: &str = "actionlint biome clang-tidy cppcheck eslint flake8 golangci-lint hadolint ktlint oxlint pre-commit pylint \
    rubocop ruff shellcheck staticcheck stylelint yamllint";
const COMPILERS: &str = "c++ cc clang clang++ g++ gcc javac make ninja rustc webpack";
/// Programs that run tasks. The operand says what they do, as in `cargo test`.
const RUNNERS: &str = "bazel bun cabal cargo cmake composer dart deno docker dotnet flutter go gradle gradlew just make \
    manage.py meson mix mvn mvnw next ng npm pnpm rails rake sbt stack swift task vite yarn zig";
const INTERPRETERS: &str = "bash node perl php python python3 ruby sh tsx zsh";
/// Prefixes that run the rest of the line as a command.
const PREFIXES: [&str; 14] = [
    "npx",
    "bunx",
    "uvx",
    "uv run",
    "poetry run",
    "pipenv run",
    "pdm run",
    "hatch run",
    "bundle exec",
    "pnpm exec",
    "python -m",
    "python3 -m",
    "coverage run -m",
    "npm exec",
];
const BYSTANDERS: &str =
    "cd echo env export grep head nohup printf set sleep sudo tail tee time timeout true :";

pattern!(TESTS = r"(?i)(^|[^a-z])(tests?|specs?|e2e|nextest|verify|checks?|ci|smoke)([^a-z]|$)");
pattern!(TYPES = r"(?i)type-?check|check[-:]types|^types$|^tsc$");
pattern!(LINT = r"(?i)lint|clippy|^vet$|checkstyle");
pattern!(BUILD = r"(?i)^(--)?build|compile|^package$|^assemble");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Tests,
    Build,
    Types,
    Lint,
}

impl std::fmt::Display for Class {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(match self {
            Self::Tests => "the tests",
            Self::Build => "the build",
            Self::Types => "the type check",
            Self::Lint => "the linter",
        })
    }
}

#[derive(Clone, Debug)]
pub(super) struct Check {
    pub class: Class,
    /// The check's name, such as `cargo test`.
    pub name: String,
    /// The operands that limit the check to a part of the code.
    operands: Vec<String>,
    /// Whether this is a script or a task, which may run any other check too.
    pub is_opaque: bool,
}

impl Check {
    /// Whether this check covers everything that `other` checks.
    pub(super) fn covers(&self, other: &Self) -> bool {
        let has = |own: &String| {
            other.operands.iter().any(|operand| operand.starts_with(own.trim_end_matches('/')))
        };
        self.class == other.class
            && (self.operands.is_empty()
                || (!other.operands.is_empty()
                    && self.operands.iter().all(has)
                    && self.operands.len() <= other.operands.len()))
    }
}

fn is_in(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|own| own == word)
}

fn base(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

pub(super) fn of(outline: &Outline, act: &Act) -> Vec<Check> {
    let mut checks: Vec<Check> = outline.programs.iter().flat_map(|words| of_program(words)).collect();
    if checks.is_empty()
        && !outline.is_read_only
        && act.output.as_deref().is_some_and(output::has_test_summary)
    {
        checks.push(Check {
            class: Class::Tests,
            name: main_program(outline),
            operands: Vec::new(),
            is_opaque: true,
        });
    }
    checks
}

fn without_prefix(words: &[String]) -> Vec<&str> {
    let mut words: Vec<&str> = words.iter().map(String::as_str).collect();
    words[0] = base(words[0]);
    while let Some(prefix) = PREFIXES
        .iter()
        .map(|own| own.split(' ').collect::<Vec<_>>())
        .find(|own| words.len() > own.len() && words.starts_with(own))
    {
        words.drain(..prefix.len());
    }
    words
}

fn of_program(words: &[String]) -> Vec<Check> {
    let words = without_prefix(words);
    let (program, arguments) = (base(words[0]), &words[1..]);
    let operands: Vec<&str> = arguments
        .iter()
        .copied()
        .filter(|word| !word.starts_with(['-', '+']) && !is_in(". ./... run", word))
        .collect();
    let check = |class, name: String, operands: &[&str], is_opaque| {
        let operands = operands
            .iter()
            .filter(|word| !is_in("test tests tests/ spec", word))
            .map(|&word| word.to_owned())
            .collect();
        Check { class, name, operands, is_opaque }
    };
    let by_name = |word: &str| {
        [(&TYPES, Class::Types), (&LINT, Class::Lint), (&TESTS, Class::Tests), (&BUILD, Class::Build)]
            .into_iter()
            .find_map(|(pattern, class)| pattern.is_match(word).then_some(class))
    };
    let lists = [
        (TESTERS, Class::Tests),
        (TYPE_CHECKERS, Class::Types),
        (LINTERS, Class::Lint),
        (COMPILERS, Class::Build),
    ];
    let by_list = |word: &str| lists.into_iter().find_map(|(list, class)| is_in(list, word).then_some(class));
    let has = |list: &str| arguments.iter().any(|word| is_in(list, word));
    match operands[..] {
        _ if has("--version --help --collect-only --list --listTests -h")
            || has("install add") && !is_in("mvn mvnw", program) =>
        {
            Vec::new()
        }
        ["check", ..] if program == "cargo" => {
            vec![check(Class::Build, "cargo check".to_owned(), &[], false)]
        }
        ["ci"] if program == "npm" => Vec::new(),
        ["clean"] | ["format", ..] => Vec::new(),
        [script, ..] if is_in(INTERPRETERS, program) && !has("-c -e -lc --test") => of_program(
            &words[words.iter().position(|word| *word == script).unwrap_or(1)..]
                .iter()
                .map(|&word| word.to_owned())
                .collect::<Vec<_>>(),
        ),
        _ if program == "node" && has("--test") => {
            vec![check(Class::Tests, "node --test".to_owned(), &operands, false)]
        }
        _ if is_in(RUNNERS, program) => {
            // Only the runners listed here accept several tasks at once.
            let tasks = operands
                .iter()
                .enumerate()
                .take(if is_in("gradle gradlew make mvn mvnw rake", program) { 9 } else { 1 });
            let task = |(index, task): (usize, &&str)| {
                let builds_and_tests = is_in("mvn mvnw gradle gradlew", program)
                    && is_in("build install package", task)
                    && !has("-x -DskipTests");
                let class = if builds_and_tests {
                    Some(Class::Tests)
                } else {
                    by_list(task).or(by_name(task).filter(|_| !task.contains('/')))
                };
                Some(check(
                    class?,
                    format!("{program} {task}"),
                    &operands[index + 1..],
                    builds_and_tests || is_in("check ci verify", task),
                ))
            };
            let checks: Vec<Check> = tasks.filter_map(task).collect();
            let is_build = checks.is_empty() && (program == "make" || has("--build"));
            if is_build { vec![check(Class::Build, program.to_owned(), &[], false)] } else { checks }
        }
        _ if let Some(class) = by_list(program) => vec![check(class, program.to_owned(), &operands, false)],
        _ if has("--check") && is_in("black prettier rustfmt isort", program) => {
            vec![check(Class::Lint, program.to_owned(), &operands, false)]
        }
        _ if program == "test" && !words[0].contains('/') => Vec::new(),
        _ => Vec::from_iter(by_name(program).map(|class| check(class, program.to_owned(), &[], true))),
    }
}

/// The first program in the line that does real work, unlike `cd` or `echo`, with its subcommand.
pub(super) fn main_program(outline: &Outline) -> String {
    let mut all = outline.programs.iter().map(|words| without_prefix(words));
    let words = all.find(|words| !is_in(BYSTANDERS, words[0])).unwrap_or_default();
    let is_name =
        |word: &&&str| word.len() < 40 && !word.starts_with('-') && !word.contains([' ', '=', ':', '@']);
    belay_base::masking::mask(
        &words.first().into_iter().chain(words.get(1).filter(is_name)).copied().collect::<Vec<_>>().join(" "),
    )
}
