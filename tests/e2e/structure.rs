//! The shape of the source: small crates whose modules form no cycle, with SQL and sandbox kinds kept in their places.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

struct Source {
    /// The directory of the crate, such as `engine/undo`.
    owner: String,
    /// The path below the crate's `src`.
    path: PathBuf,
    lines: usize,
    /// The text without comments and unit tests.
    code: String,
}

fn files_below(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_below(&path) } else { vec![path] }).collect()
}

fn sources() -> Vec<Source> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let manifest: toml::Table = fs::read_to_string(root.join("Cargo.toml")).unwrap().parse().unwrap();
    let members =
        manifest["workspace"]["members"].as_array().unwrap().iter().map(|member| member.as_str().unwrap());
    let mut all = Vec::new();
    for owner in members.filter(|member| *member != "tests") {
        let top = root.join(owner).join("src");
        for file in
            files_below(&top).into_iter().filter(|file| file.extension().is_some_and(|end| end == "rs"))
        {
            let (text, path) =
                (fs::read_to_string(&file).unwrap(), file.strip_prefix(&top).unwrap().to_owned());
            let is_test = path.with_extension("").iter().any(|part| part == "tests");
            let code = text.lines().take_while(|line| !is_test && *line != "mod tests {");
            let code = Vec::from_iter(code.filter(|line| !line.trim_start().starts_with("//"))).join("\n");
            all.push(Source { owner: owner.to_owned(), path, lines: text.lines().count(), code });
        }
    }
    assert!(all.len() > 100);
    all
}

/// The crates, and the files in them, whose code matches `pattern`.
fn matching(pattern: &str) -> Vec<(String, PathBuf)> {
    let pattern = Regex::new(pattern).unwrap();
    sources()
        .into_iter()
        .filter(|file| pattern.is_match(&file.code))
        .map(|file| (file.owner, file.path))
        .collect()
}

#[test]
fn no_crate_is_too_long_to_read() {
    let mut lines = BTreeMap::<String, usize>::new();
    sources().into_iter().for_each(|file| *lines.entry(file.owner).or_default() += file.lines);
    lines.retain(|_, count| *count > 12_000);
    assert_eq!(lines, BTreeMap::new());
    let files = matching(r"(?m)^impl Sandbox \{");
    assert!((1..=8).contains(&files.len()), "{files:?}");
}

#[test]
fn the_modules_of_a_crate_form_no_cycle() {
    let [group, word] =
        [r"\bcrate::(\{[^;]*|\w+)", r"(?:^|[{,]\s*)(\w+)"].map(|pattern| Regex::new(pattern).unwrap());
    let mut uses = BTreeMap::<(String, String), BTreeSet<String>>::new();
    for file in sources() {
        let module = file.path.with_extension("").iter().next().unwrap().to_str().unwrap().to_owned();
        let named = group
            .captures_iter(&file.code)
            .flat_map(|found| Vec::from_iter(word.captures_iter(&found[1]).map(|name| name[1].to_owned())));
        let others = Vec::from_iter(named.filter(|name| *name != module));
        uses.entry((file.owner, module)).or_default().extend(others);
    }
    // Take away the modules that use none of those that are left. Whatever remains is in a cycle, or uses one.
    loop {
        let left = BTreeSet::from_iter(uses.keys().cloned());
        uses.retain(|(owner, _), used| used.iter().any(|name| left.contains(&(owner.clone(), name.clone()))));
        if uses.len() == left.len() {
            break;
        }
    }
    assert!(uses.is_empty(), "{uses:#?}");
}

#[test]
fn only_the_backends_ask_for_a_kind() {
    let mut files =
        matching(r"[=!]= SandboxKind::|SandboxKind::\w+\)? (=>|\||if )|matches!\(.*SandboxKind::");
    // These two choose which kind to create.
    let makers = [Path::new("placement.rs"), Path::new("cli/agent.rs")];
    files.retain(|(owner, path)| owner != "engine/backends" && !makers.contains(&path.as_path()));
    assert_eq!(files, []);
}

#[test]
fn sql_stays_with_the_crates_that_own_a_database() {
    let owners = BTreeSet::from_iter(
        matching(r#""(SELECT|INSERT|UPDATE|DELETE) "#).into_iter().map(|(owner, _)| owner),
    );
    // `image` indexes disks, `store` lists its packs, and `tree` reads the databases in a sandbox.
    assert_eq!(
        Vec::from_iter(owners),
        ["engine/catalog", "engine/image", "engine/store", "engine/tree", "tracing"]
    );
}

#[test]
fn advice_for_every_front_end_names_a_flag_only_in_a_whole_command() {
    let [hint, command] = [r#"\.with_hint\((?:\s|format!\()*"([^"]*)""#, "`[a-z]+ [^`]*`"]
        .map(|pattern| Regex::new(pattern).unwrap());
    // Only the command line can bisect, evaluate, import or launch an agent.
    let shared = |file: &Source| {
        file.owner.starts_with("engine")
            && !["engine/agents", "engine/eval", "engine/remote", "engine/review"].contains(&&*file.owner)
    };
    let mut hints = Vec::new();
    for file in sources().into_iter().filter(shared) {
        hints.extend(hint.captures_iter(&file.code).map(|found| found[1].to_owned()));
    }
    assert!(hints.len() > 50);
    hints.retain(|text| command.replace_all(text, "").contains("--"));
    assert_eq!(hints, [""; 0]);
}
