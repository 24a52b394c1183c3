//! Compares the graph's scheduler with first-in, first-out scheduling.

use std::sync::Arc;

use stardb_planner::{StatementOutcome, execute};
use stardb_query::{PlanContext, Runtime};
use stardb_storage::{Clock, Database, ObjectId, Options};
use stardb_syntax as syntax;

use crate::graph::{AttachOptions, Graph, SavedSynopses};
use crate::operators::OperatorConfig;
use crate::{Program, evaluate_once};

#[test]
fn a_burst_queues_at_most_half_of_what_first_in_first_out_does() {
    let options = Options { directory: None, clock: Clock::manual(), memory_limit: 1 << 30, snapshot_interval: None };
    let database = Database::open(options).unwrap();
    let runtime = Arc::new(Runtime::new(1 << 30, evaluate_once).unwrap());
    let tasks =
        tokio::runtime::Builder::new_multi_thread().thread_stack_size(stardb_functions::STACK_BYTES).build().unwrap();
    let run = |sql: String| {
        let mut transaction = database.begin();
        let context = PlanContext::at(runtime.clone(), database.snapshot(), Arc::default(), 0);
        let task = tasks.spawn(async move {
            let outcome =
                execute(&syntax::parse(&sql).unwrap()[0], None, &Arc::new(context), &mut transaction).await.unwrap();
            transaction.commit().unwrap().await.unwrap();
            if let StatementOutcome::CreatedQuery(program) = outcome { Some(program.definition.clone()) } else { None }
        });
        tasks.block_on(task).unwrap()
    };
    run("CREATE STREAM s (id int, k int, x float8, text text)".to_owned());
    run("CREATE TABLE t AS SELECT n % 10 AS k, n AS copy FROM generate_series(1, 30) n".to_owned());
    let queries = [
        "SELECT k, sum(x * 2) FROM s WHERE id % 3 > 0 GROUP BY k",
        "SELECT max(length(text) + k) FROM s WHERE text LIKE 'row%'",
        "SELECT copy, avg(x) FROM s JOIN t USING (k) GROUP BY copy",
        "SELECT count(DISTINCT id % 50) FROM s WHERE x > 10",
        "SELECT upper(text), id FROM s ORDER BY 1, 2 LIMIT 3",
        "SELECT k, Count() FROM s WHERE text || id LIKE '%1%' GROUP BY k",
    ];
    let programs =
        (0..).zip(queries).map(|(number, query)| run(format!("CREATE CONTINUOUS QUERY q{number} AS {query}")).unwrap());
    let definitions: Vec<_> = programs.collect();
    let before = database.snapshot();
    // The planner links to another build of this crate, so its programs cannot be used here.
    let plan = |definition| Arc::new(Program::of_stored(definition, Default::default(), &runtime, &before).unwrap());
    let programs: Vec<_> = definitions.iter().map(plan).collect();
    run("INSERT INTO s SELECT n, n % 10, n * 0.5, 'row ' || n FROM generate_series(1, 40000) n".to_owned());
    let after = database.snapshot();
    let burst: Vec<_> =
        after.streams().flat_map(|s| s.segments().map(|rows| (s.definition.id, rows.clone()))).collect();

    let [(scheduled, results), (naive, expected)] = [false, true].map(|is_naive| {
        let mut graph = Graph::new(true, before.clone(), 0);
        if is_naive {
            graph.make_first_in_first_out();
        }
        let attach = |(id, program): (u64, &Arc<Program>)| {
            let query = ObjectId(id);
            let setting = OperatorConfig::exact(&runtime, program.lifetime());
            let result_of = &|_| unreachable!();
            let options = AttachOptions {
                query,
                config: setting,
                refreshed: before.commit,
                result_of,
                saved: &SavedSynopses::default(),
            };
            graph.attach(&program.incremental_plan().unwrap().spec, &options).unwrap()
        };
        let attachments: Vec<_> = (0..).zip(&programs).map(attach).collect();
        graph.follow(&after, &burst, &mut drop);
        let mut results = Vec::new();
        for query in &attachments {
            graph
                .dump(query.result(), &mut |rows| {
                    results.push(format!("{rows:?}"));
                    Ok(())
                })
                .unwrap();
        }
        (graph.peak_queue_bytes, results)
    });
    println!("peak queue bytes: {scheduled} against {naive}");
    assert!(results.len() == queries.len() && results == expected);
    assert!(2 * scheduled <= naive, "{scheduled} bytes against {naive}");
}
