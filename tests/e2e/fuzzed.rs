//! Each input in `tests/fuzz/found`, a seed or a finding, passes the target that its name starts with.

#[test]
fn what_fuzzing_has_found_stays_mended() {
    let replay = || {
        let inputs = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fuzz/found")).unwrap();
        for path in inputs.map(|entry| entry.unwrap().path()) {
            let name = path.file_name().unwrap().to_str().unwrap();
            let target = match name.split('-').next().unwrap() {
                "syntax" => stardb_fuzz::syntax,
                "copy" => stardb_fuzz::copy,
                "timestamps" => stardb_fuzz::timestamps,
                "log" => stardb_fuzz::log,
                "segment" => stardb_fuzz::segment,
                "blocks" => stardb_fuzz::blocks,
                "peer" => stardb_fuzz::peer,
                _ => panic!("{name} is for no target"),
            };
            eprintln!("{name}");
            target(&std::fs::read(&path).unwrap());
        }
    };
    std::thread::Builder::new().stack_size(stardb_functions::STACK_BYTES).spawn(replay).unwrap().join().unwrap();
}
