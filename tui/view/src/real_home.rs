//! What `belay apply` will do to the real home, and what it did, in words.

use belay_engine::real_home::HomePlan;
use belay_themes::{Palette, Role};
use belay_tree::changes::Change;
use belay_tree::files::FileKind;

use crate::changes::Tally;
use crate::preview::{LISTED, consequences, tops};
use crate::row::Row;
use crate::words::first_few;

pub fn of_plan(plan: &HomePlan, palette: &Palette) -> Vec<Row> {
    let mut rows = Vec::from_iter(plan.is_empty().then(|| Row::plain("there is nothing to apply")));
    rows.extend(
        (!plan.is_empty()).then(|| Row::plain(format!("changes {}", Tally::of(&plan.changes).in_words()))),
    );
    rows.extend(consequences(groups(plan), ["adds     ", "deletes  ", "replaces "], palette));
    let verb = if plan.request.overwrite { "overwrites" } else { "conflict in" };
    let conflicts = plan.conflicts.iter().map(|conflict| format!("{verb} {conflict}"));
    let refusal = plan
        .obstacle()
        .filter(|_| plan.conflicts.is_empty() || plan.request.overwrite)
        .map(|error| error.to_string());
    rows.extend(
        shortfall(plan)
            .into_iter()
            .chain(conflicts)
            .chain(refusal)
            .map(|text| Row::of(text, palette[Role::Error])),
    );
    rows
}

/// What is added, deleted and replaced. All changes in a repository's own directory count as one.
fn groups(plan: &HomePlan) -> [Vec<String>; 3] {
    let mut groups: [Vec<String>; 3] = Default::default();
    for file in tops(plan.changes.files.iter()) {
        let repository = file.path.ancestors().skip(1).find(|above| above.name() == ".git");
        let name = format!("{}{}", file.path, if file.kind == FileKind::Dir { "/" } else { "" });
        let (group, name) = match (repository, &file.old_path, file.change) {
            (Some(repository), ..) => (2, format!("parts of {repository}/")),
            (_, Some(old), _) => {
                groups[1].push(old.to_string());
                (0, name)
            }
            (_, _, Change::Added) => (0, name),
            (_, _, Change::Removed) => (1, name),
            _ => (2, name),
        };
        groups[group].push(name);
        groups[group].dedup();
    }
    groups
}

/// Lists the chosen changes that are not applied. Callers show this before anything else.
pub fn shortfall(plan: &HomePlan) -> Option<String> {
    (!plan.kept.is_empty()).then(|| format!("not applied: {}", first_few(&plan.kept, 4 * LISTED)))
}

pub fn summary(done: &HomePlan) -> String {
    match done.step {
        Some(step) => {
            format!("applied {} to the real home, as step {step}", Tally::of(&done.changes).in_words())
        }
        None => "there was nothing to apply".to_owned(),
    }
}
