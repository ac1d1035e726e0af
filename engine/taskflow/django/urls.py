"""The dashboard, for `path("ops/", include("taskflow.django.urls"))`."""

from django.urls import path, re_path

from taskflow.django import views

app_name = "taskflow"
urlpatterns = [
    path("", views.for_people, name="index"),
    re_path(r"^(?P<taskflow_page>metrics/?|static/.*)\Z", views.for_programs),
    path("<path:taskflow_page>", views.for_people),
]
