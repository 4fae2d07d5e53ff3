//! Upgrades the catalog from format 1 to format 2, which numbers steps and keeps the evidence that an undo needs.

use belay_base::error::Result;
use belay_base::ids::SandboxId;
use belay_store::Json;
use regex_lite::{Captures, Regex};
use rusqlite::{Connection, OptionalExtension};
use serde_json::{Value, json};

/// The changes to the schema. They leave the id of the undone command in `moves.steps`, as [`upgrade_rows`] expects.
const TABLES: &str = r#"
    ALTER TABLE sandboxes ADD last_step INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE sandboxes ADD last_comment INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE sandboxes ADD last_look INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE sandboxes ADD check_line TEXT;
    ALTER TABLE sandboxes ADD identity TEXT NOT NULL DEFAULT '';
    ALTER TABLE sandboxes ADD origin INTEGER;
    ALTER TABLE sandboxes ADD attempt TEXT;
    ALTER TABLE sandboxes ADD mirror TEXT;
    -- Format 1 names a fork's origin only in the label of its first checkpoint.
    UPDATE sandboxes SET identity = json_quote(lower(hex(randomblob(16)))), origin = (
        SELECT max(other.id) FROM sandboxes AS other, checkpoints AS first
        WHERE first.sandbox = sandboxes.id AND first.number = 0 AND other.id < sandboxes.id
            AND first.label GLOB 'fork of ' || other.name || '-ckpt-[0-9]*'
            AND NOT EXISTS (SELECT 1 FROM log WHERE sandbox = sandboxes.id AND instr(body, '"kind":"import"')));
    ALTER TABLE checkpoints ADD host_edits TEXT;
    ALTER TABLE commands ADD step INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE commands ADD state TEXT NOT NULL DEFAULT '"ended"';
    ALTER TABLE commands ADD footprint TEXT NOT NULL DEFAULT '{}';
    ALTER TABLE commands ADD outside TEXT;
    ALTER TABLE commands ADD processes TEXT NOT NULL DEFAULT '[]';
    CREATE INDEX commands_open ON commands (sandbox) WHERE ended_at IS NULL;
    ALTER TABLE sessions ADD bound_at INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE moves ADD steps TEXT;
    ALTER TABLE moves ADD is_redo INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE moves ADD planned INTEGER;
    ALTER TABLE moves ADD outside TEXT;
    ALTER TABLE moves ADD kept TEXT NOT NULL DEFAULT '[]';
    CREATE TABLE outputs (command INTEGER PRIMARY KEY REFERENCES commands ON DELETE CASCADE, packed BLOB NOT NULL);
    CREATE TABLE comments (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        sandbox INTEGER NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
        number INTEGER NOT NULL,
        path TEXT NOT NULL,
        text TEXT NOT NULL,
        actor TEXT NOT NULL,
        created_at INTEGER NOT NULL,
        anchor TEXT NOT NULL,
        session INTEGER,
        run INTEGER
    );
    CREATE INDEX comments_by_sandbox ON comments (sandbox);
    CREATE TABLE deliveries (
        comment INTEGER NOT NULL REFERENCES comments ON DELETE CASCADE,
        session INTEGER NOT NULL,
        time INTEGER NOT NULL,
        PRIMARY KEY (comment, session)
    ) WITHOUT ROWID;
    CREATE TABLE viewed (
        sandbox INTEGER NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
        path TEXT NOT NULL,
        content TEXT NOT NULL,
        checkpoint INTEGER NOT NULL,
        PRIMARY KEY (sandbox, path, content)
    ) WITHOUT ROWID;
    UPDATE moves SET steps = undid;
    ALTER TABLE moves DROP undid;
"#;

/// The statements that upgrade the rows of sandbox `?1`. They must run in this order.
const ROWS: [&str; 6] = [
    "UPDATE commands SET step = place
     FROM (SELECT id AS own, row_number() OVER (ORDER BY id) AS place FROM commands WHERE sandbox = ?1) WHERE id = own",
    "UPDATE sandboxes SET last_step = (SELECT count(*) FROM commands WHERE sandbox = ?1) WHERE id = ?1",
    // Format 1 left a step open for ever if the process that waited for it died. The step's changes are in the
    // checkpoint before the next step.
    "UPDATE commands SET ended_at = started_at
     WHERE sandbox = ?1 AND ended_at IS NULL AND step < (SELECT last_step FROM sandboxes WHERE id = ?1)",
    "UPDATE commands SET state = json_quote(CASE
         WHEN ended_at IS NULL THEN 'running'
         WHEN exit_code IS NULL AND (SELECT output FROM calls WHERE command = id) IS NULL THEN 'unknown'
         ELSE 'ended' END)
     WHERE sandbox = ?1",
    r#"UPDATE moves SET planned = target
       WHERE sandbox = ?1 AND can_redo AND (SELECT spec -> 'folder' FROM sandboxes WHERE id = ?1) IS NOT NULL
       AND (steps IS NOT NULL OR EXISTS (
           SELECT 1 FROM checkpoints WHERE sandbox = ?1 AND number = target AND parent = saved AND cause = '"restore"'))"#,
    "UPDATE moves SET steps = (SELECT json_group_array(step) FROM commands
                               WHERE sandbox = ?1 AND (id = moves.steps OR run = moves.rejected))
     WHERE sandbox = ?1",
];

/// A run's number, its review, how many of its steps are missing, and the numbers of the others.
type Reviewed = (u64, Json<Value>, u64, Json<Vec<u64>>);

pub(crate) fn upgrade(db: &Connection) -> Result<()> {
    db.execute_batch(TABLES)?;
    let ids: Vec<SandboxId> =
        db.prepare("SELECT id FROM sandboxes")?.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?;
    ids.into_iter().try_for_each(|id| upgrade_rows(db, id).and_then(|()| upgrade_journal(db, id)))
}

/// Upgrades one sandbox's format 1 rows, from a store or an archive. The rows must already be in format 2 tables.
pub(crate) fn upgrade_rows(db: &Connection, sandbox: SandboxId) -> Result<()> {
    ROWS.iter().try_for_each(|sql| db.execute(sql, [sandbox]).map(drop))?;
    let sql = "SELECT number, review, missing_steps,
                      (SELECT json_group_array(step ORDER BY id) FROM commands WHERE sandbox = ?1 AND run = number)
               FROM runs WHERE sandbox = ?1 AND json_valid(review)";
    let runs: Vec<Reviewed> =
        db.prepare(sql)?.query_map([sandbox], |row| row.try_into())?.collect::<Result<_, _>>()?;
    for (number, Json(mut review), missing, Json(steps)) in runs {
        // Thinning removes a run's oldest steps first, so the missing steps are at the start.
        renumber(&mut review, |place| {
            steps.get(usize::try_from(place.checked_sub(missing + 1)?).ok()?).copied()
        });
        db.execute(
            "UPDATE runs SET review = ? WHERE sandbox = ? AND number = ?",
            (Json(review), sandbox, number),
        )?;
    }
    Ok(())
}

/// Changes the step numbers in a review to the sandbox's step numbers. Format 1 counted each run's steps from 1.
fn renumber(review: &mut Value, step_at: impl Fn(u64) -> Option<u64>) {
    let mention =
        Regex::new(r"(^step |before step |^one of steps )(\d+)(?: to (\d+))?").expect("the pattern is valid");
    let number = |text: &str| {
        text.parse().ok().and_then(&step_at).map_or_else(|| text.to_owned(), |step| step.to_string())
    };
    let replace = |found: &Captures| {
        let last = found.get(3).map(|last| format!(" to {}", number(last.as_str())));
        format!("{}{}{}", &found[1], number(&found[2]), last.unwrap_or_default())
    };
    for occurrence in review.get_mut("occurrences").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(Value::String(summary)) = occurrence.get_mut("summary") {
            *summary = mention.replace(summary, replace).into_owned();
        }
        let evidence = occurrence.get_mut("evidence").and_then(Value::as_array_mut).into_iter().flatten();
        evidence
            .filter_map(|own| own.get_mut("step"))
            .for_each(|step| *step = json!(step.as_u64().and_then(&step_at)));
    }
}

/// Upgrades the journal of a rewind, undo or restore that was killed under format 1, so that the next
/// command can complete it.
fn upgrade_journal(db: &Connection, sandbox: SandboxId) -> Result<()> {
    let sql = "SELECT pending_move FROM sandboxes WHERE id = ? AND pending_move IS NOT NULL";
    let Some(Json::<Value>(mut journal)) = db.query_row(sql, [sandbox], |row| row.get(0)).optional()? else {
        return Ok(());
    };
    let (guard, wanted) = (journal["guard"].clone(), &mut journal["wanted"]);
    let (undo, target, run) =
        (wanted["way"]["Undo"].clone(), wanted["target"].clone(), wanted["options"]["rejects"].clone());
    let sql = "SELECT json_group_array(step) FROM commands WHERE sandbox = ? AND (id = ? OR run = ?)";
    wanted["steps"] = db
        .query_row(sql, (sandbox, undo["command"].as_u64(), run.as_u64()), |row| {
            row.get::<_, Json<Value>>(0)
        })?
        .0;
    let base = match (&undo["only_until"], wanted["way"].get("Restore")) {
        (_, Some(_)) => {
            let sql = "SELECT parent FROM checkpoints WHERE sandbox = ? AND number = ?";
            let parent: Option<u64> =
                db.query_row(sql, (sandbox, target.as_u64()), |row| row.get(0)).optional()?.flatten();
            parent.map_or_else(|| guard.clone(), Value::from)
        }
        (until, None) => until.clone(),
    };
    if !base.is_null() {
        wanted["partial"] = json!({"base": base, "planned": target, "has_disk": base != guard});
        wanted["notice"]["target"] = Value::Null;
    }
    if undo.is_object() {
        wanted["way"] = json!("Undo");
    }
    wanted["rejects"] = json!(run.as_u64().map(|run| (run, Value::Null)));
    journal["git_locks"] = json!([]);
    Ok(db
        .execute("UPDATE sandboxes SET pending_move = ? WHERE id = ?", (Json(journal), sandbox))
        .map(drop)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reviews_steps_get_their_numbers_in_the_sandbox() {
        let review = |first: u64, last: u64| {
            json!({"occurrences": [
                {"summary": format!("one of steps {first} to {last} broke `step 1`"), "evidence": [{"step": last}, {"step": null}]},
                {"summary": format!("an outside edit broke `make` before step {first}"), "evidence": []},
            ]})
        };
        let mut old = review(1, 2);
        renumber(&mut old, |place| [7, 9].get(place as usize - 1).copied());
        assert_eq!(old, review(7, 9));
    }
}
