//! Images, the artifacts made from them, and the spare kernel. The callers choose the types of the stored values.

use belay_base::error::Result;
use belay_store::{Json, Time};
use jiff::Timestamp;
use rusqlite::Connection;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::sql;

/// Each image's name, creation time and value, sorted by name.
pub fn all<T: DeserializeOwned>(db: &Connection) -> Result<Vec<(String, Timestamp, T)>> {
    sql::all(db, "SELECT name, created_at, value FROM images ORDER BY name", [], |row| {
        Ok((row.get(0)?, row.get::<_, Time>(1)?.0, sql::json(row, 2)?))
    })
}

pub fn named<T: DeserializeOwned>(db: &Connection, name: &str) -> Result<Option<T>> {
    sql::first(db, "SELECT value FROM images WHERE name = ?", [name], |row| sql::json(row, 0))
}

/// The newest image that is called `name`, or `name` followed by `+` and its extra packages.
pub fn newest_variant<T: DeserializeOwned>(db: &Connection, name: &str) -> Result<Option<T>> {
    let query = "SELECT value FROM images WHERE name = ?1 OR name GLOB ?1 || '+*' ORDER BY created_at DESC";
    sql::first(db, query, [name], |row| sql::json(row, 0))
}

/// Records an image, and deletes the artifacts made from an earlier image of the same name.
pub fn keep(db: &Connection, name: &str, image: &impl Serialize) -> Result<()> {
    sql::change(db, "DELETE FROM artifacts WHERE image = ?", [name])?;
    let insert = "INSERT INTO images (name, created_at, value) VALUES (?1, ?2, ?3)
                  ON CONFLICT DO UPDATE SET created_at = ?2, value = ?3";
    sql::change(db, insert, (name, Time::now(), Json(image)))
}

pub fn remove(db: &Connection, name: &str) -> Result<()> {
    sql::change(db, "DELETE FROM images WHERE name = ?", [name])?;
    // Delete the spare kernel with the last image, unless the user supplied it: belay could not get that again.
    sql::change(db, "DELETE FROM kernel WHERE NOT is_supplied AND NOT EXISTS (SELECT 1 FROM images)", [])
}

/// The name of the image that the user has made the default.
pub fn chosen(db: &Connection) -> Result<Option<String>> {
    sql::first(db, "SELECT name FROM images WHERE is_default", [], |row| row.get(0))
}

pub fn choose(db: &Connection, name: &str) -> Result<()> {
    sql::change(db, "UPDATE images SET is_default = (name = ?)", [name])
}

pub fn artifacts<T: DeserializeOwned>(db: &Connection) -> Result<Vec<T>> {
    sql::all(db, "SELECT value FROM artifacts", [], |row| sql::json(row, 0))
}

pub fn artifact<T: DeserializeOwned>(db: &Connection, image: &str, key: &str) -> Result<Option<T>> {
    sql::first(db, "SELECT value FROM artifacts WHERE image = ? AND key = ?", [image, key], |row| {
        sql::json(row, 0)
    })
}

/// Records an artifact of `image`. Does nothing if the image has been removed.
pub fn keep_artifact(db: &Connection, image: &str, key: &str, artifact: &impl Serialize) -> Result<()> {
    sql::change(
        db,
        "INSERT OR REPLACE INTO artifacts SELECT name, ?, ? FROM images WHERE name = ?",
        (key, Json(artifact), image),
    )
}

pub fn spare_kernel<T: DeserializeOwned>(db: &Connection) -> Result<Option<T>> {
    sql::first(db, "SELECT value FROM kernel", [], |row| sql::json(row, 0))
}

pub fn keep_spare_kernel(db: &Connection, kernel: &impl Serialize, is_supplied: bool) -> Result<()> {
    sql::change(db, "DELETE FROM kernel", [])?;
    sql::change(db, "INSERT INTO kernel VALUES (?, ?)", (is_supplied, Json(kernel)))
}
