from django.db import models


class Order(models.Model):
    shipped = models.IntegerField(default=0)


class Line(models.Model):
    order = models.ForeignKey(Order, models.CASCADE)
