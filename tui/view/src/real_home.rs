//! What `belay apply` will do to the real home, and what it did, in words.

use belay_engine::real_home::HomePlan;
use belay_themes::{Palette, Role};

use crate::changes::Tally;
use crate::preview::{LISTED, consequences, groups};
use crate::row::Row;
use crate::words::first_few;

pub fn of_plan(plan: &HomePlan, palette: &Palette) -> Vec<Row> {
    let mut rows = Vec::from_iter(plan.is_empty().then(|| Row::plain("there is nothing to apply")));
    rows.extend(
        (!plan.is_empty()).then(|| Row::plain(format!("changes {}", Tally::of(&plan.changes).in_words()))),
    );
    let [deleted, added, changed] = groups(&plan.changes);
    rows.extend(consequences([added, deleted, changed], ["adds     ", "deletes  ", "replaces "], palette));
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
