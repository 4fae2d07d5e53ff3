//! The dashboard's I/O: carries out the queries, operations, errands and outings that the state asks for. All of them
//! report back with events.

mod errands;
mod files;
mod operations;
mod outing;
mod output;
mod queries;
