//! Who gets in, and what they may do.

use crate::server::{Client, Server, sqlstate, stardb};

#[test]
fn off_loopback_the_server_needs_a_password() {
    let refused = stardb().args(["serve", "--in-memory", "--listen", "0.0.0.0:0"]).output().unwrap();
    assert!(!refused.status.success());
    assert!(String::from_utf8_lossy(&refused.stderr).contains("a password is needed"));
}

#[tokio::test]
async fn users_have_their_own_passwords_and_rights() {
    let mut server = Server::start(&["--password", "s3cret", "--clock", "manual"]);
    assert_eq!(sqlstate(Client::connect(server.port, "star", "wrong").await), "28P01");
    let setup = "CREATE STREAM s (n int); CREATE USER reader PASSWORD 'pässword' READ ONLY; CREATE USER writer WITH PASSWORD 'pen'";
    Client::connect(server.port, "star", "s3cret").await.unwrap().rows(setup).await;
    server.crash();

    assert_eq!(sqlstate(Client::connect(server.port, "reader", "s3cret").await), "28P01");
    let administrator = Client::connect(server.port, "anyone", "s3cret").await.unwrap();
    let reader = Client::connect(server.port, "reader", "pässword").await.unwrap();
    let writer = Client::connect(server.port, "writer", "pen").await.unwrap();
    writer.rows("INSERT INTO s VALUES (1)").await;
    assert_eq!(reader.rows("SELECT current_user, Count() FROM s; LISTEN c").await, ["reader|1"]);
    for sql in [
        "INSERT INTO s VALUES (2)",
        "SET default_transaction_read_only = off; TRUNCATE s",
        "COPY s FROM STDIN",
        "CREATE CONTINUOUS QUERY q AS SELECT 1 SYNC 1 minute",
        "PREPARE p AS INSERT INTO s VALUES (2); EXECUTE p",
        "SELECT star.set_clock('2030-01-01')",
        "SELECT pg_notify('c', 'forged')",
        "ALTER USER reader READ WRITE",
        "ALTER USER writer PASSWORD 'mine'",
    ] {
        assert_eq!(sqlstate(reader.try_rows(sql).await), "42501", "{sql}");
    }
    assert_eq!(sqlstate(writer.try_rows("CREATE USER another PASSWORD 'x'").await), "42501");
    assert_eq!(
        reader.rows("SELECT rolname, rolpassword FROM pg_roles ORDER BY 1").await,
        ["reader|NULL", "star|NULL", "writer|NULL"]
    );

    reader.rows("ALTER USER reader PASSWORD 'new'").await;
    assert!(Client::connect(server.port, "reader", "new").await.is_ok());
    administrator.rows("ALTER USER writer READ ONLY; DROP USER reader").await;
    assert_eq!(sqlstate(writer.try_rows("INSERT INTO s VALUES (3)").await), "42501");
    assert_eq!(sqlstate(reader.try_rows("SELECT * FROM s").await), "28000");
    assert_eq!(sqlstate(Client::connect(server.port, "reader", "new").await), "28P01");
}
