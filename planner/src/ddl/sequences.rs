//! CREATE SEQUENCE and ALTER SEQUENCE.

use std::sync::Arc;

use stardb_query::PlanContext;
use stardb_storage::{Change, Column, Identity, Sequence, Transaction, Type};
use stardb_syntax::{Alteration, IdentitySpec};
use stardb_types::{Error, Result};

use super::access::relation;
use super::columns::{new_identity, position_of};

pub(super) fn create(name: String, spec: IdentitySpec, transaction: &Transaction) -> Result<Change> {
    let values = new_identity(spec, &Column::new(&name, Type::Int8), transaction)?;
    Ok(Change::PutSequence {
        from: None,
        to: Arc::new(Sequence { id: transaction.new_id(), name, values, owned_by: None }),
    })
}

pub(super) fn alter(
    from: &Arc<Sequence>,
    alteration: &Alteration,
    context: &PlanContext,
    transaction: &mut Transaction,
) -> Result<()> {
    let mut to = Sequence::clone(from);
    match alteration {
        Alteration::Restart(value) => {
            to.values =
                Identity { sequence: transaction.new_id(), first: value.unwrap_or(to.values.start), ..to.values };
        }
        Alteration::OwnedBy(None) => to.owned_by = None,
        Alteration::OwnedBy(Some((name, column))) => {
            let owner = relation(name, context)?;
            to.owned_by = Some((owner.id(), position_of(owner.columns(), column)?));
        }
        _ => return Err(Error::unsupported("that change to a sequence")),
    }
    Ok(transaction.change(Change::PutSequence { from: Some(from.clone()), to: Arc::new(to) })?)
}
