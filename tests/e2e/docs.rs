//! The `sql` blocks of each page of the manual run, in order, on a fresh server.

use std::path::Path;

use crate::server::Server;

pub fn sql_blocks(page: &str) -> impl Iterator<Item = &str> {
    page.split("```sql\n").skip(1).filter_map(|block| block.split("```").next())
}

#[tokio::test]
async fn the_sql_in_the_manual_runs() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let pages = std::fs::read_dir(root.join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|kind| kind == "md"))
        .chain([root.join("README.md")]);
    let mut blocks = 0;
    for text in pages.map(|page| std::fs::read_to_string(page).unwrap()).filter(|text| text.contains("```sql")) {
        let server = Server::start(&["--in-memory"]);
        let client = server.connect().await;
        // A source or a sink starts only once it is committed, and the manual's addresses are not the test's.
        if text.contains("CREATE SINK") {
            client.rows("BEGIN").await;
        }
        for block in sql_blocks(&text) {
            client.rows(block).await;
            blocks += 1;
        }
    }
    assert!(blocks > 5);
}

#[test]
fn every_guarantee_names_a_test() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let folders =
        ["tests/e2e", "tests/e2e/cluster", "tests/e2e/connectors", "storage/tests/storage", "storage/tests/faults"];
    let files = folders.iter().flat_map(|folder| std::fs::read_dir(root.join(folder)).unwrap());
    let tests: String = files.filter_map(|file| std::fs::read_to_string(file.unwrap().path()).ok()).collect();
    let rows = include_str!("../../docs/guarantees.md").lines().filter(|line| line.ends_with("` |"));
    let names: Vec<_> = rows.flat_map(|row| row.rsplit('|').nth(1).unwrap().split('`').skip(1).step_by(2)).collect();
    assert!(names.len() > 20);
    names.iter().for_each(|name| assert!(tests.contains(&format!("fn {name}()")), "{name}"));
}
