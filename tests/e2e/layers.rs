//! The code keeps to the layers that `docs/architecture.md` lists: a crate uses only the crates before it there, and a
//! top-level module only the modules before it in its crate.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Expr, Item, Token, UseTree};

/// A crate's source files, by their paths below `src`.
type Sources = BTreeMap<PathBuf, String>;

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// Each crate's folder with its modules, lowest first.
fn documented_layers() -> Vec<(&'static str, Vec<&'static str>)> {
    let page = include_str!("../../docs/architecture.md");
    let map = page.split("\n## ").find(|section| section.starts_with("Map of the code")).unwrap();
    let layers_of = |section: &'static str| {
        let first_cells = section.lines().filter_map(|line| line.strip_prefix("| ")?.split('|').next());
        let modules = first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
        (section.split('`').next().unwrap(), modules.collect())
    };
    map.split("\n### `").skip(1).map(layers_of).collect()
}

fn read_sources(source: &Path, folder: &Path, sources: &mut Sources) {
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            read_sources(source, &path, sources);
        } else {
            sources.insert(path.strip_prefix(source).unwrap().to_owned(), std::fs::read_to_string(&path).unwrap());
        }
    }
}

/// `a/b.rs` and `a/b/mod.rs` are both the module `a::b`.
fn module_of(file: &Path) -> Vec<String> {
    let parts = file.with_extension("").iter().map(|part| part.to_str().unwrap().to_owned()).collect::<Vec<_>>();
    parts.into_iter().filter(|part| !["mod", "lib", "main"].contains(&part.as_str())).collect()
}

/// Each path that a `use` imports, and the name that it gets.
fn flatten(tree: &UseTree, prefix: Vec<String>) -> Vec<(Vec<String>, String)> {
    let with = |name: &syn::Ident| [prefix.clone(), vec![name.to_string()]].concat();
    match tree {
        UseTree::Path(path) => flatten(&path.tree, with(&path.ident)),
        UseTree::Name(name) => vec![(with(&name.ident), name.ident.to_string())],
        UseTree::Rename(rename) => vec![(with(&rename.ident), rename.rename.to_string())],
        UseTree::Glob(_) => vec![(prefix, "*".to_owned())],
        UseTree::Group(group) => group.items.iter().flat_map(|tree| flatten(tree, prefix.clone())).collect(),
    }
}

/// What one file takes from the root of its crate, and the types that it defines or gives methods.
#[derive(Default)]
struct References {
    module: Vec<String>,
    root_names: BTreeSet<String>,
    defined: BTreeSet<String>,
    extended: BTreeSet<String>,
}

impl References {
    fn note(&mut self, path: &[String]) {
        let ups = path.iter().take_while(|part| *part == "super").count();
        match path {
            [first, name, ..] if first == "crate" => _ = self.root_names.insert(name.clone()),
            _ if ups > 0 && ups == self.module.len() => self.root_names.extend(path.get(ups).cloned()),
            _ => {}
        }
    }
}

impl Visit<'_> for References {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        flatten(&item.tree, Vec::new()).iter().for_each(|(path, _)| self.note(path));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.note(&Vec::from_iter(path.segments.iter().map(|segment| segment.ident.to_string())));
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        let arguments = call.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated).unwrap_or_default();
        arguments.iter().for_each(|argument| self.visit_expr(argument));
    }

    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Struct(syn::ItemStruct { ident, .. })
            | Item::Enum(syn::ItemEnum { ident, .. })
            | Item::Type(syn::ItemType { ident, .. }) => _ = self.defined.insert(ident.to_string()),
            Item::Impl(block) if block.trait_.is_none() => {
                if let syn::Type::Path(own) = &*block.self_ty {
                    self.extended.extend(own.path.segments.last().map(|last| last.ident.to_string()));
                }
            }
            Item::Mod(inner) => {
                self.module.push(inner.ident.to_string());
                visit::visit_item(self, item);
                self.module.pop();
                return;
            }
            _ => {}
        }
        visit::visit_item(self, item);
    }
}

/// Everything in one crate that goes against its layers.
fn violations(sources: &Sources, layers: &[&str]) -> Vec<String> {
    // The module that each name at the crate's root comes from. A glob is under `*`.
    let mut exports = BTreeMap::new();
    let mut files = Vec::new();
    for (file, text) in sources {
        let syntax = syn::parse_file(text).unwrap();
        let module = module_of(file);
        match module.first().cloned() {
            Some(top) if top == "tests" => {}
            Some(top) => {
                let mut references = References { module, ..References::default() };
                references.visit_file(&syntax);
                files.push((file.display(), top, references));
            }
            None => {
                let uses =
                    syntax.items.iter().filter_map(|item| if let Item::Use(item) = item { Some(item) } else { None });
                let paths = uses.flat_map(|item| flatten(&item.tree, Vec::new()));
                exports.extend(paths.map(|(path, name)| (name, path[0].clone())));
            }
        }
    }
    let rank = |module: &str| layers.iter().position(|layer| *layer == module);
    let mut found = Vec::new();
    for missing in layers.iter().filter(|layer| files.iter().all(|(_, top, _)| top != *layer)) {
        found.push(format!("{missing} is listed and does not exist"));
    }
    for (file, top, references) in &files {
        let Some(own) = rank(top) else {
            found.push(format!("{file} is in no layer"));
            continue;
        };
        for name in &references.root_names {
            let home = Some(name).filter(|name| rank(name).is_some()).or(exports.get(name)).or(exports.get("*"));
            // What is left is a macro, or comes from another crate.
            if let Some(home) = home.filter(|home| rank(home) > Some(own)) {
                found.push(format!("{file} uses {name} from {home}, which is above {top}"));
            }
        }
        // A lower layer could call such a method without importing anything.
        let is_defined = |name: &String, here: bool| {
            files.iter().any(|(_, other, there)| (other == top) == here && there.defined.contains(name))
        };
        for name in references.extended.iter().filter(|name| is_defined(name, false) && !is_defined(name, true)) {
            found.push(format!("{file} adds methods to {name}, which {top} does not define"));
        }
    }
    found
}

#[test]
fn no_module_uses_one_above_it() {
    for (folder, layers) in documented_layers() {
        let source = root().join(folder).join("src");
        let mut sources = Sources::new();
        read_sources(&source, &source, &mut sources);
        assert_eq!(violations(&sources, &layers), [""; 0], "in {folder}");
    }
}

#[test]
fn no_crate_uses_one_above_it() {
    let metadata = std::process::Command::new(env!("CARGO"))
        .args(["metadata", "--no-deps", "--offline", "--format-version=1"])
        .output()
        .unwrap();
    let metadata: serde_json::Value = serde_json::from_slice(&metadata.stdout).unwrap();
    let workspace = Path::new(metadata["workspace_root"].as_str().unwrap());
    let folders: Vec<_> = documented_layers().iter().map(|(folder, _)| workspace.join(folder)).collect();
    let rank = |folder: &Path| folders.iter().position(|listed| listed == folder);
    for package in metadata["packages"].as_array().unwrap() {
        let folder = Path::new(package["manifest_path"].as_str().unwrap()).parent().unwrap();
        if folder.starts_with(workspace.join("tests")) {
            continue;
        }
        let own = rank(folder).unwrap_or_else(|| panic!("{} is in no layer", folder.display()));
        let normal = package["dependencies"].as_array().unwrap().iter().filter(|used| used["kind"].is_null());
        for used in normal.filter_map(|used| used["path"].as_str()) {
            assert!(rank(Path::new(used)).is_some_and(|used| used < own), "{} uses {used}", folder.display());
        }
    }
}

#[test]
fn each_way_up_is_found() {
    let with_low = |text: &str| {
        let files = [
            ("lib.rs", "pub use high::High;"),
            ("high.rs", "pub struct High; use crate::low::inner;"),
            ("low/inner.rs", text),
        ];
        violations(&files.map(|(file, text)| (file.into(), text.to_owned())).into(), &["low", "high"])
    };
    assert_eq!(with_low("use super::Own; mod tests { use super::super::Own; }"), [""; 0]);
    for upward in [
        "use crate::high::High;",
        "use crate::{low, High as Other};",
        "use super::super::high;",
        "fn f() { crate::high::g() }",
        "fn f(_: Vec<crate::High>) {}",
        "fn f() { assert!(crate::high::g()) }",
        "impl High {}",
    ] {
        assert_eq!(with_low(upward).len(), 1, "{upward}");
    }
}
