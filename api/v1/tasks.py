from typing import Annotated

from apiflask import EmptySchema
from pydantic import BaseModel, BeforeValidator, Field, StringConstraints

from api.v1.base import Next, Output, Paging, api_blueprint, caller
from shared.fields import Storable, Time
from shared.tasks import access
from shared.tasks.access import NewTask, Status, TaskChanges
from shared.tasks.filters import TaskFilter
from shared.tasks.listing import Sort, cursor_after, list_tasks
from shared.tasks.repeats import RepeatName
from taskflow.database import reading, transaction
from workers.jobs.task_mail import drop_reminder, plan_mail

blueprint = api_blueprint("tasks")


class Task(Output):
    id: int
    title: str
    description: str | None
    status: Status
    created_by: int = Field(description="A user's id. `GET /users` has the names.")
    assigned_to: int | None = Field(description="A user's id.")
    due_at: Time | None
    remind_at: Time | None
    repeat: RepeatName | None
    next_id: int | None = Field(description="The task that was made when this repeating one was finished.")
    created_at: Time
    updated_at: Time


class TaskPage(BaseModel):
    data: list[Task]
    next: Next


class TaskQuery(Paging, TaskFilter):
    sort: Annotated[Sort, BeforeValidator(lambda text: text.strip().lower())] = Field(
        "id", description="A minus reverses it. Tasks with no due time come last either way."
    )
    cursor: Annotated[str, StringConstraints(strip_whitespace=True, max_length=60), Storable] | None = Field(
        None, description="The `next` of the page before."
    )


@blueprint.get("/tasks")
@blueprint.input(TaskQuery, location="query", arg_name="query")
@blueprint.output(TaskPage)
def index(query: TaskQuery) -> TaskPage:
    """List the tasks that you may see"""
    with reading() as db:
        tasks, cursor = query.fetch(
            lambda limit: list_tasks(db, caller(), query, sort=query.sort, cursor=query.cursor, limit=limit),
            lambda last: cursor_after(last, query.sort),
        )
    return TaskPage(data=list(map(Task.model_validate, tasks)), next=cursor)


@blueprint.post("/tasks")
@blueprint.input(NewTask, arg_name="given")
@blueprint.output(Task, 201)
def create(given: NewTask) -> Task:
    """Create a task"""
    with transaction() as db:
        return Task.model_validate(access.create_task(db, caller(), given, plan_mail))


@blueprint.get("/tasks/<int:id>")
@blueprint.output(Task)
def show(id: int) -> Task:
    """Read a task"""
    with reading() as db:
        return Task.model_validate(access.get_task(db, caller(), id))


@blueprint.patch("/tasks/<int:id>")
@blueprint.input(TaskChanges, arg_name="given")
@blueprint.output(Task)
@blueprint.doc(responses={403: "An assignee may change only the status."})
def change(id: int, given: TaskChanges) -> Task:
    """Change a task"""
    with transaction() as db:
        return Task.model_validate(access.update_task(db, caller(), id, given, plan_mail))


@blueprint.delete("/tasks/<int:id>")
@blueprint.output(EmptySchema, 204)
@blueprint.doc(responses={403: "Only its creator or an admin may."})
def delete(id: int) -> str:
    """Delete a task"""
    with transaction() as db:
        drop_reminder(db, access.delete_task(db, caller(), id))
    return ""
