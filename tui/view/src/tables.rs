//! A database's changes: its schema, then the rows of each table.

use belay_themes::{Palette, Role};
use belay_tree::diff::{ContentDiff, TableDiff};

use super::changes::Tally;
use super::words::count;
use super::{Row, visible, width};

const MAX_COLUMN: usize = 48;

pub(super) fn rows(content: &ContentDiff, palette: &Palette) -> Vec<Row> {
    let mut rows = Vec::new();
    if !content.schema.is_empty() {
        rows.extend([Row::new(), Row::of("schema", palette[Role::Accent])]);
    }
    for object in &content.schema {
        for (sql, sign, role) in [(&object.old, "−", Role::Removed), (&object.new, "+", Role::Added)] {
            rows.extend(
                sql.iter()
                    .flat_map(|sql| sql.lines())
                    .map(|line| Row::of(format!("{sign} {}", line.replace('\t', "    ")), palette[role])),
            );
        }
    }
    for table in &content.tables {
        rows.push(Row::new());
        rows.extend(table_rows(table, palette));
    }
    rows
}

fn table_rows(table: &TableDiff, palette: &Palette) -> Vec<Row> {
    let all = table.rows.iter().flat_map(|row| [&row.old, &row.new]).flatten().chain([&table.columns]);
    let widths: Vec<usize> = (0..table.columns.len())
        .map(|column| all.clone().map(|row| width(&visible(&row[column]))).max().unwrap_or(0).min(MAX_COLUMN))
        .collect();
    let grid = |cells: Vec<Row>| {
        Row::join(
            cells.into_iter().zip(&widths).map(|(cell, &width)| cell.fit(width)),
            &Row::of(" │ ", palette[Role::Border]),
        )
    };
    let tally = Tally {
        added: table.added as usize,
        changed: table.changed as usize,
        removed: table.removed as usize,
        ..Tally::default()
    };
    let mut rows = vec![
        Row::of(format!("table {}  ", table.name), palette[Role::Accent])
            .then(tally.brief(palette))
            .and(" rows", palette[Role::Dim]),
        Row::plain("  ")
            .then(grid(table.columns.iter().map(|name| Row::of(name, palette[Role::Dim])).collect())),
    ];
    for change in &table.rows {
        let sides = [
            (&change.old, &change.new, "− ", [Role::Removed, Role::RemovedLine, Role::RemovedWord]),
            (&change.new, &change.old, "+ ", [Role::Added, Role::AddedLine, Role::AddedWord]),
        ];
        for (values, other, sign, [ink, line, word]) in sides {
            let cell = |(column, value): (usize, &String)| match other {
                Some(other) if other[column] != *value => Row::of(value, palette[word]),
                _ => Row::plain(value),
            };
            rows.extend(values.iter().map(|values| {
                Row::of(sign, palette[ink])
                    .then(grid(values.iter().enumerate().map(cell).collect()))
                    .on(palette[line])
            }));
        }
    }
    let hidden = tally.files() - table.rows.len();
    rows.extend(
        (hidden > 0).then(|| Row::of(format!("  and {}", count(hidden, "more row")), palette[Role::Dim])),
    );
    rows
}
