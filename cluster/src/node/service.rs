//! Hands each request of another node to the component that answers it.

use std::sync::Arc;

use http::StatusCode;
use stardb_types::{Code, Error};
use tonic::body::Body;
use tower::ServiceExt;

use super::Node;
use super::joining::{AdoptRequest, JoinRequest, ProbeRequest};
use crate::rpc::{Envelope, Routes, Service, refusal};

impl Service for Node {
    async fn answer(self: &Arc<Self>, envelope: Envelope, request: http::Request<Body>) -> http::Response<Body> {
        let is_call = Routes::is_call(&request);
        if envelope.cluster == 0 && is_call {
            let routes =
                Routes::default().with::<JoinRequest>(self).with::<ProbeRequest>(self).with::<AdoptRequest>(self);
            let unknown = || Code::InvalidAuthorization.error("only a member of its cluster may ask that of a node");
            return routes.answer(request, self.memory_limit, unknown).await;
        }
        let member = self.member().filter(|member| {
            member.consensus.id == envelope.to && member.consensus.caller.cluster() == envelope.cluster
        });
        let Some(member) = member else {
            return refusal(StatusCode::CONFLICT, format!("it is not node {} of the caller's cluster", envelope.to));
        };
        if member.consensus.machine.lock().state.has_left(envelope.from) {
            return refusal(StatusCode::GONE, format!("node {} has left the cluster", envelope.from));
        }
        if is_call {
            let unknown = || Error::internal("a member has sent a request that no member answers");
            return member.routes.answer(request, self.memory_limit, unknown).await;
        }
        let Ok(reply) = member.reads.plans.worker().into_worker_server().oneshot(request).await;
        reply
    }
}
