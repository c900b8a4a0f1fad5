------------------------------- MODULE Restore -------------------------------
(* Two restores take over one partition, in a race or one after the other.   *)
(* No cluster is known to be dead: it may write or delete at any later time, *)
(* which covers the late requests of one that is.                            *)
(*                                                                           *)
(* Each cluster is one uploader, whose edits are as in Upload.tla.           *)
EXTENDS Guards, Integers
CONSTANT ObjectsMax

Clusters == 1 .. 3
Founder == 1
Unpublished == -1

VARIABLES
    owners,     \* The generations that are claimed.
    clusters,
    store,      \* The objects and published roots in the bucket.
    deleting,   \* Deletions that have passed the check of the owner.
    objects     \* How many have been named.
vars == <<owners, clusters, store, deleting, objects>>

Roots == {key \in store : key.kind = "root"}
RootOf(c) ==
    [kind |-> "root", generation |-> clusters[c].generation,
     version |-> clusters[c].version, names |-> clusters[c].names]

IsBelow(a, b) ==
    IF a.generation # b.generation /\ Guard("GenerationOutranks")
    THEN a.generation < b.generation ELSE a.version < b.version
Highest == {root \in Roots : \A other \in Roots : ~IsBelow(root, other)}

Runs(c) == clusters[c].claimed /\ clusters[c].read
Owns(c) == clusters[c].generation + 1 \notin owners

Init ==
    /\ owners = {1} /\ store = {} /\ deleting = {} /\ objects = 0
    /\ clusters = [c \in Clusters |->
            [generation |-> IF c = Founder THEN 1 ELSE 0,
             claimed |-> c = Founder, read |-> c = Founder,
             version |-> 0, names |-> {}, published |-> IF c = Founder THEN 0 ELSE Unpublished]]

FindOwner(c) ==
    /\ clusters[c].generation = 0 /\ clusters[c - 1].generation # 0
    /\ \E highest \in owners :
        /\ highest + 1 \notin owners
        /\ clusters' = [clusters EXCEPT ![c].generation = highest + 1]
    /\ UNCHANGED <<owners, store, deleting, objects>>

Claim(c) ==
    /\ clusters[c].generation # 0 /\ ~clusters[c].claimed
    /\ Guard("CreateOnlyClaim") => clusters[c].generation \notin owners
    /\ owners' = owners \cup {clusters[c].generation}
    /\ clusters' = [clusters EXCEPT ![c].claimed = TRUE]
    /\ UNCHANGED <<store, deleting, objects>>

ReadRoot(c) ==
    /\ clusters[c].generation # 0 /\ ~clusters[c].read
    /\ Guard("ClaimBeforeReading") => clusters[c].claimed
    /\ \E root \in IF Roots = {} THEN {RootOf(c)} ELSE Highest :
        clusters' = [clusters EXCEPT
            ![c].read = TRUE, ![c].version = root.version, ![c].names = root.names,
            ![c].published = IF Guard("RestoredClusterPublishesEmptyRoot") THEN Unpublished ELSE 0]
    /\ UNCHANGED <<owners, store, deleting, objects>>

Commit(c) ==
    LET object == [kind |-> "object", generation |-> clusters[c].generation, id |-> objects] IN
    /\ Runs(c) /\ objects < ObjectsMax /\ objects' = objects + 1
    /\ store' = store \cup {object}
    /\ clusters' = [clusters EXCEPT ![c].version = @ + 1, ![c].names = {object}]
    /\ UNCHANGED <<owners, deleting>>

IsPublished(c) == clusters[c].published = clusters[c].version

Publish(c) ==
    /\ Runs(c) /\ ~IsPublished(c)
    /\ store' = store \cup {RootOf(c)}
    /\ clusters' = [clusters EXCEPT ![c].published = clusters[c].version]
    /\ UNCHANGED <<owners, deleting, objects>>

IsGarbage(c, key) ==
    IF key.kind = "root" THEN IsBelow(key, RootOf(c))
    ELSE key.generation <= clusters[c].generation /\ key \notin clusters[c].names

(* This takes in the deletions that follow a publication.                    *)
Sweep(c) ==
    /\ Runs(c) /\ IsPublished(c)
    /\ Guard("CheckOwnerBeforeDeleting") => Owns(c)
    /\ deleting' = deleting \cup {key \in store : IsGarbage(c, key)}
    /\ UNCHANGED <<owners, clusters, store, objects>>

Delete ==
    \E key \in deleting :
        /\ store' = store \ {key} /\ deleting' = deleting \ {key}
        /\ UNCHANGED <<owners, clusters, objects>>

(* An operator can ask for a sweep at any time. These need no asking.        *)
SweepsUnasked(c) == clusters[c].version > 0 \/ (c # Founder /\ Guard("RestoredClusterSweepsEmptyLog"))

Progress ==
    Delete \/ \E c \in Clusters : ReadRoot(c) \/ Publish(c) \/ (SweepsUnasked(c) /\ Sweep(c))

Next ==
    \/ Delete
    \/ \E c \in Clusters :
        FindOwner(c) \/ Claim(c) \/ ReadRoot(c) \/ Commit(c) \/ Publish(c) \/ Sweep(c)
Spec == Init /\ [][Next]_vars /\ WF_vars(Progress)

(* A cluster that a restore has replaced is promised nothing.                *)
Holders == {c \in Clusters : Runs(c) /\ Owns(c)}

CommittedReadable == \A c \in Holders : clusters[c].names \subseteq store

PublishedWhole == \A root \in Highest : root.names \subseteq store

OrphansGo == <>[](\E c \in Holders : store \subseteq clusters[c].names \cup {RootOf(c)})
=============================================================================
